"""A trace is made again when a value that the function reads from outside has changed."""

import dataclasses
import enum
import functools
import logging
import types

import numpy as np
import pytest
import torch

from tests.support import launches, randn
from triton_ops import fused, optim

Kind = enum.Enum("Kind", [f"K{i}" for i in range(2000)])
LOG = logging.getLogger(__name__)


class Base:
    gain = 2.0

    def scaled(self, x):
        return x * self.gain


class Holder(Base):
    def __call__(self, x):
        return self.scaled(x)

    def scaled(self, x):
        return super().scaled(x)

    @torch.no_grad()
    def without_gradient(self, x):
        return x * self.gain


@dataclasses.dataclass(slots=True)
class Slotted:
    gain: float = 2.0


def gain_of(owner):
    return owner.gain


def with_a_custom_function(owner):
    class Scale(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x * owner.gain

    return lambda x: Scale.apply(x)


def assert_follows(function, change, *more):
    ours, x = fused(function), -randn(3).abs()
    with launches(2):
        before = ours(x, *more)
        change()
        after = ours(x, *more)
    assert not torch.equal(before, after)
    torch.testing.assert_close(after, function(x, *more))


WAYS_TO_AN_OBJECT = {
    "a bound method": lambda owner: Base.scaled.__get__(owner),
    "a call of a method": lambda owner: lambda x: owner.scaled(x),
    "a decorated method": lambda owner: lambda x: owner.without_gradient(x),
    "a callable": lambda owner: owner,
    "a call of a callable": lambda owner: lambda x: owner(x),
    "a helper's argument": lambda owner: lambda x: x * gain_of(owner),
    "getattr": lambda owner: lambda x: x * getattr(owner, "gain", 1.0),
    "a partial": lambda owner: functools.partial(Base.scaled, owner),
    "a list of objects": lambda owner: (lambda own: lambda x: sum(o(x) for o in own))([owner]),
    "a default": lambda owner: (lambda f: lambda x: f(x))(lambda x, o=owner: x * o.gain),
    "another fused function": lambda owner: fused(lambda x: x * owner.gain),
    "a custom Function": with_a_custom_function,
}


@pytest.mark.parametrize("way", WAYS_TO_AN_OBJECT)
@pytest.mark.parametrize("changed", ["instance", "class"])
def test_an_attribute_by_any_route(way, changed, monkeypatch):
    owner = Holder()
    target = owner if changed == "instance" else Base
    assert_follows(WAYS_TO_AN_OBJECT[way](owner), lambda: monkeypatch.setattr(target, "gain", 3.0))


@pytest.mark.parametrize("owner", [Slotted(), types.SimpleNamespace(gain=2.0)], ids=type)
def test_other_kinds_of_object(owner):
    assert_follows(lambda x: x * gain_of(owner), lambda: setattr(owner, "gain", 3.0))


def test_modules():
    block = torch.nn.Sequential(torch.nn.LeakyReLU(0.1))
    assert_follows(block, lambda: setattr(block[0], "negative_slope", 0.5))
    assert_follows(lambda x: block(x), lambda: block.append(torch.nn.Tanh()))
    assert_follows(lambda x: block(x), lambda: block.register_forward_hook(lambda m, i, y: y + 1))
    dropout = torch.nn.Dropout(1.0).eval()
    assert_follows(lambda x: dropout(x) + 1, dropout.train)


def test_collections():
    options, terms, array = {}, [1.0], np.ones(2)
    assert_follows(lambda x: x * options.get("beta", 1.0), lambda: options.update(beta=2.0))
    assert_follows(lambda x, key: x * options[key], lambda: options.update(beta=3.0), "beta")
    softplus = torch.nn.functional.softplus
    assert_follows(lambda x: softplus(x, **options), lambda: options.update(beta=4.0))
    assert_follows(lambda x: sum(k * x for k in terms), lambda: terms.append(2.0))
    assert_follows(lambda x: x * float(array.sum()), lambda: array.fill(3))


def test_functions_that_are_replaced_or_passed_in():
    own = types.SimpleNamespace(helper=torch.sin, gain=2.0, kind=Kind.K0)
    assert_follows(lambda x: own.helper(x), lambda: setattr(own, "helper", lambda x: x * own.gain))
    assert_follows(lambda x, f: f(x), lambda: setattr(own, "gain", 3.0), own.helper)
    assert_follows(lambda x: x * (own.kind is Kind.K0), lambda: setattr(own, "kind", Kind.K1))


def test_a_rule_follows_too():
    options = {"size": 1.0}

    class Descent(optim.RuleOptimizer):
        @staticmethod
        def rule(w, g):
            return w - options.get("size") * g

    w = torch.zeros_like(randn(2), requires_grad=True)
    w.grad, optimizer = torch.ones_like(w), Descent([w])
    with launches():
        for options["size"] in (1.0, 2.0):
            optimizer.step()
    assert w.tolist() == [-3.0, -3.0]


def test_logs_and_values_that_are_not_read_trace_nothing():
    model, state, traces = torch.nn.Linear(1, 1), {"gain": 2.0, "step": 0}, []

    def function(x):
        traces.append(1)
        LOG.debug("traced")
        return x * model.in_features * state["gain"]

    ours = fused(function)
    for step in range(3):
        model.step = state["step"] = step
        ours(randn(3))
        function(randn(3))
    assert len(traces) == 1 + 3


def test_a_number_that_keeps_changing_is_named():
    config, x = types.SimpleNamespace(), randn(3)
    ours = fused(lambda x: x * config.gain)

    def with_gain(gain):
        config.gain = gain
        return ours(x)

    with pytest.warns(UserWarning, match="`config.gain` keeps changing") as caught:
        found = [with_gain(gain) for gain in range(8)]
    assert len(caught) == 1
    torch.testing.assert_close(found, [x * gain for gain in range(8)])


def test_too_many_values_are_refused():
    table = dict.fromkeys(range(2000), 1.0)
    with pytest.raises(NotImplementedError, match="over 1,000 outside values, such as `table"):
        fused(lambda x, key: x * table[key])(randn(3), 0)
