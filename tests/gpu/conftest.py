"""Ordinary programs that only a GPU can judge. `--rehearse-gpu` runs their logic on the CPU."""

import pytest

import triton_ops


@pytest.fixture(autouse=True)
def default_backend(checker):
    """They run as a user's program does, which in a rehearsal means on the plain path."""
    with triton_ops.use_backend("auto"):
        yield
