"""The private names of `torch.nn.Module` that `fuse` relies on."""

import pytest
from torch import nn

from triton_ops._runtime.torch_compat import (
    CHILDREN,
    calls_only_forward,
    forward_hooks_within,
    own_parameters,
)


def test_children_are_listed_by_name():
    model = nn.Sequential(nn.ReLU())
    assert getattr(model, CHILDREN) == {"0": model[0]}


@pytest.mark.parametrize("hook", ["forward", "forward_pre", "full_backward", "full_backward_pre"])
def test_hooks_are_seen_until_they_are_removed(hook):
    model = nn.Sequential(nn.Sequential(leaf := nn.ReLU()))
    with getattr(leaf, f"register_{hook}_hook")(print):
        assert not calls_only_forward(leaf)
        assert forward_hooks_within(model) == hook.startswith("forward")
    assert calls_only_forward(leaf)
    assert forward_hooks_within(model) == 0


def test_a_compiled_module_or_another_call_does_more_than_its_forward():
    compiled = nn.ReLU()
    compiled.compile(backend="eager")
    assert not calls_only_forward(compiled)
    for name in ("__call__", "_call_impl"):
        assert hasattr(nn.Module, name)
        assert not calls_only_forward(type("Other", (nn.ReLU,), {name: print})())


def test_parameters_that_are_none_are_listed():
    layer = nn.Linear(1, 1, bias=False)
    assert own_parameters(layer) == {"weight": layer.weight, "bias": None}
