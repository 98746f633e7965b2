"""Every test runs the kernels: on the GPU if there is one, else in the checked interpreter."""

import contextlib

import hypothesis
import pytest
import torch
from torch.utils._python_dispatch import _disable_current_modes

import triton_ops
from tests.support import DEVICE
from triton_ops._runtime.tuning import TUNABLES, overridden
from triton_ops.perf.audit.compiling import compile_launch
from triton_ops.perf.checker.launcher import Checker, checked
from triton_ops.perf.stub import TARGETS

hypothesis.settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=25,
    suppress_health_check=list(hypothesis.HealthCheck),
)
hypothesis.settings.load_profile("seeded")

# The tensors are tiny, and xdist already fills the cores.
torch.set_num_threads(1)
torch.backends.cudnn.allow_tf32 = False


def pytest_addoption(parser):
    parser.addoption(
        "--compile-for",
        choices=list(TARGETS),
        help="also compile every launch of every test for this card; slow, and needs no GPU",
    )
    parser.addoption(
        "--rehearse-gpu",
        action="store_true",
        help="with no GPU, run the tests marked gpu on the CPU, which checks only their own logic",
    )


class CompilingChecker(Checker):
    """The interpreter accepts much that the compiler refuses."""

    def __init__(self, target):
        super().__init__()
        self._target = target

    def run(self, call):
        super().run(call)
        with _disable_current_modes():
            compile_launch(call, self._target)


def pytest_collection_modifyitems(config, items):
    if config.getoption("rehearse_gpu"):
        return
    for item in items:
        if item.get_closest_marker("gpu") and DEVICE.type != "cuda":
            item.add_marker(pytest.mark.skip(reason="needs a CUDA device"))


@pytest.fixture(autouse=True)
def checker(request):
    """The `Checker` that watches this test's launches; its `records` list them."""
    marked = request.node.get_closest_marker
    target = request.config.getoption("compile_for")
    torch.manual_seed(0)
    with contextlib.ExitStack() as stack:
        stack.enter_context(triton_ops.use_backend("triton"))
        if DEVICE.type == "cpu" and not marked("real_blocks"):
            stack.enter_context(overridden({name: each.small for name, each in TUNABLES.items()}))
        yield (
            None
            if marked("unchecked")
            else stack.enter_context(checked(CompilingChecker(target) if target else None))
        )
