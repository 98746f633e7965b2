"""Performance sweeps and kernel audits. `python -m triton_ops.perf --help` lists the commands."""

from triton_ops.perf.stub import stub_driver

__all__ = ["stub_driver"]
