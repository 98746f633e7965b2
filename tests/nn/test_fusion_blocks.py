"""`fuse` on the Python that users write: it must act as before, or leave the block alone."""

import copy
import random
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import triton_ops
from tests.support import DEVICE, launches, randn
from triton_ops.nn import fuse, unfuse

CALLS = []
DEBUG = False


class Counter(nn.Module):
    calls = 0

    def forward(self, x):
        self.calls += 1
        return x


class Base(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(2, 2, 1)
        self.a, self.b = nn.BatchNorm2d(2), nn.BatchNorm2d(2)
        self.norms = nn.ModuleList([nn.BatchNorm2d(2), nn.BatchNorm2d(2)])
        self.clip, self.counter, self.extra = nn.LeakyReLU(inplace=True), Counter(), None
        self.gain, self.seen = 2.0, []

    def forward(self, x):
        return F.silu(self.a(x))

    def helper(self, x, mask=None):
        return self.b(x).relu_() if mask is None else x * mask

    @property
    def doubled(self):
        return 2 * self.gain


def block_with(forward):
    return type("Block", (Base,), {"forward": forward})().to(DEVICE, torch.float64)


def assert_acts_alike(plain, fused):
    x, found = randn(2, 2, 2, 2, grad=True), []
    for block in (plain, fused):
        torch.manual_seed(0), random.seed(0), CALLS.clear()
        given = x.clone()
        out = block(given)
        inputs = [x, *block.parameters()]
        gradients = torch.autograd.grad(out.sin().sum(), inputs, materialize_grads=True)
        found.append([out, given, gradients, block.state_dict(), len(CALLS), len(block.seen)])
    torch.testing.assert_close(*found)


def loops(self, x):
    for i, norm in enumerate(self.norms):
        x = F.hardswish(norm(x), inplace=True) + i
    return x


def shapes(self, x):
    n, c, h, w = x.shape
    parts = [torch.relu(getattr(self, name)(x)) for name in ("a", "b")]
    return torch.cat(parts, dim=1).view(n, 2 * c, h * w)[:, 1:, ...] / len(x)


def side_effects(self, x):
    CALLS.append(1)
    self.seen.append(x)
    return F.relu6(self.a(self.counter(x))) * random.random() * self.counter.calls


def modes(self, x):
    x = self.a(x).relu() * self.gain
    if self.extra is not None:
        x = self.extra(x)
    return F.dropout(x, 0.5, self.training) if self.training else -x


def into_a_fresh_tensor(self, x):
    y = self.conv(x)
    y += self.a(x)
    return y.relu()


FUSED = {
    "method": (lambda self, x, mask=None: self.helper(x, mask), ["relu(bn)"]),
    "residual first": (lambda self, x: torch.add(x, self.a(x)), ["bn + residual"]),
    "two norms": (lambda self, x: F.silu(self.a(x).add_(self.b(x))), ["silu(bn + bn)"]),
    "one norm twice": (lambda self, x: self.a(x) + self.a(self.conv(x)), ["bn + bn"]),
    "loops": (loops, ["hardswish(bn)"] * 2),
    "shapes": (shapes, ["relu(bn)"] * 2),
    "side effects": (side_effects, ["relu6(bn)"]),
    "modes": (modes, ["relu(bn)"]),
    "into a fresh tensor": (into_a_fresh_tensor, ["relu(bn + residual)"]),
}


@pytest.mark.parametrize("case", FUSED)
def test_is_fused_and_acts_as_before(case):
    forward, patterns = FUSED[case]
    plain = block_with(forward)
    fused = copy.deepcopy(plain)
    assert [place.pattern for place in fuse(fused).fused] == patterns
    assert (fused.seen, fused.counter.calls, fused.a.num_batches_tracked) == ([], 0, 0)
    for _ in range(2):
        with launches():
            assert_acts_alike(plain, fused)


def used_twice(self, x):
    y = self.a(x)
    return y.relu() * y


def into_the_input(self, x):
    x += self.a(x.clone())
    return x.relu()


def input_changed_between(self, x):
    with_old_values = self.a(x.detach())
    return with_old_values + self.clip(x)


def mode_changed_between(self, x):
    y = self.a(self.conv(x))
    self.a.eval()
    return y.relu()


def statistics_read_between(self, x):
    y, mean = self.a(self.conv(x)), self.a.running_mean.sum()
    return y.relu() + mean


def assigns(self, x):
    self.gain += 1
    return self.a(x).relu() * self.gain


def without_gradients(self, x):
    with torch.no_grad():
        y = self.a(x).relu()
    return x + y


def checks_a_result(self, x):
    y = self.seen.append(1)
    return self.a(x).relu() if y is None else x


def fills_a_list(self, x):
    found = []
    list.append(found, x)
    return self.a(x).relu() * len(found)


SKIPPED = {
    "used twice": (used_twice, "not used exactly once"),
    "into the input": (into_the_input, "added in place"),
    "input changed": (input_changed_between, "input may be changed in place"),
    "mode changed": (mode_changed_between, "may use or change it"),
    "statistics read": (statistics_read_between, "may use or change it"),
    "scaled sum": (lambda self, x: torch.add(x, self.a(x), alpha=2), "no fused form"),
    "number": (lambda self, x: (self.a(x) + 1).relu(), "no fused form"),
    "assigns": (assigns, "assigns to the attribute gain"),
    "with": (without_gradients, "`with` or `try`"),
    "data": (lambda self, x: self.a(x).relu() if x.sum() > 0 else x, "branches on"),
    "global": (lambda self, x: x if DEBUG else self.a(x).relu(), "branches on"),
    "grad mode": (lambda self, x: self.a(x).relu() if torch.is_grad_enabled() else x, "branches"),
    "is None": (checks_a_result, "uses `is`"),
    "None passed": (lambda self, x: self.helper(self.a(x), CALLS.clear()), "uses `is`"),
    "list": (fills_a_list, "passes on a list"),
    "escapes": (lambda self, x: Base.forward(self, x), "passes the module itself on"),
    "property": (lambda self, x: self.a(x).relu() * self.doubled, "property doubled"),
}


@pytest.mark.parametrize("case", SKIPPED)
def test_is_left_alone_with_a_reason(case):
    forward, reason = SKIPPED[case]
    block = block_with(forward)
    cls, report = type(block), fuse(block)
    assert not report.fused
    assert type(block) is cls
    assert reason in dict(report.skipped)["a"]


def test_attributes_and_modes_may_change_after_fusing():
    plain = block_with(modes)
    fused = copy.deepcopy(plain)
    fuse(fused)
    for name, value in [("training", False), ("gain", 3), ("extra", nn.Tanh()), ("extra", None)]:
        for block in (plain, fused):
            setattr(block, name, value)
        with launches():
            assert_acts_alike(plain, fused)


def test_a_call_to_super():
    class Derived(Base):
        def forward(self, x):
            return super().forward(x) + super(Derived, self).helper(x)  # noqa: UP008

    plain = Derived().to(DEVICE, torch.float64)
    fused = copy.deepcopy(plain)
    assert [place.name for place in fuse(fused).fused] == ["a", "b"]
    with launches():
        assert_acts_alike(plain, fused)


def test_other_arguments_take_the_original_forward(checker):
    block = block_with(lambda self, x, mask=None: self.helper(x, mask))
    fuse(block)
    x = randn(2, 2, 2, 2)
    assert torch.equal(block(x, x), x * x)
    assert torch.equal(block(x, mask=x), x * x)
    assert not checker.records


@pytest.mark.parametrize("shape", [(2, 1, 1), (3, 2, 2, 2, 2)])
def test_a_sum_that_broadcasts_takes_the_original_steps(shape):
    plain = block_with(lambda self, x, y: (self.a(x) + y).relu())
    fused = copy.deepcopy(plain)
    assert fuse(fused).fused
    x, y = randn(2, 2, 2, 2), randn(*shape)
    torch.testing.assert_close(fused(x, y), plain(x, y))


@pytest.mark.parametrize(
    "forward", [lambda self, x, y: self.a(x) + y, lambda self, x, y: y + self.a(x)]
)
def test_a_sum_of_two_layouts_keeps_its_layout(forward):
    plain = block_with(forward)
    fused = copy.deepcopy(plain)
    assert fuse(fused).fused
    x, y = randn(2, 2, 2, 2), randn(2, 2, 2, 2).contiguous(memory_format=torch.channels_last)
    torch.testing.assert_close(fused(x, y), plain(x, y), check_stride=True)


def test_a_forward_set_on_an_instance_is_respected():
    block = block_with(Base.forward)
    block.a.forward = lambda x: x
    assert "forward set on the instance" in dict(fuse(block).skipped)["a"]
    block = block_with(Base.forward)
    block.forward = lambda x: x
    assert "is set on the instance" in dict(fuse(block).skipped)["a"]


def test_methods_may_be_replaced_after_fusing():
    block = block_with(lambda self, x: self.helper(x) * self.gain)
    assert fuse(block).fused
    x = randn(2, 2, 2, 2)
    block.helper = lambda x: setattr(block, "gain", block.gain + 1) or x
    assert torch.equal(block(x), 3 * x)
    del block.helper
    type(block).__mro__[1].helper = lambda self, x: -x
    assert torch.equal(block(x), -3 * x)


def test_a_block_with_methods_and_globals_compiles_as_one_graph():
    plain = block_with(lambda self, x: F.relu(self.helper(x) + self.a(x)) * self.gain)
    fused = copy.deepcopy(plain)
    assert len(fuse(fused).fused) == 2
    torch._dynamo.reset()
    fused.compile(fullgraph=True, backend="aot_eager")
    with launches():
        assert_acts_alike(plain, fused)


def test_our_own_modules_are_fused():
    model = nn.Sequential(triton_ops.nn.BatchNorm1d(2), nn.Identity(), triton_ops.nn.ReLU6())
    assert fuse(model).fused == [("0", "relu6(bn)")]


def test_unfuse_refuses_a_class_that_was_replaced_again():
    block = block_with(Base.forward)
    fuse(block)
    block.__class__ = type("Sharded", (type(block),), {})
    with launches():
        block(randn(2, 2, 2, 2))
    with pytest.raises(RuntimeError, match="replaced again after fuse"):
        unfuse(block)


class Residual(nn.Sequential):
    def __call__(self, x):
        return x + super().__call__(x)


def shifted(base):
    return type("Shifted", (base,), {"__call__": lambda self, x: base.__call__(self, x) + 1})


@pytest.mark.parametrize(
    "layers",
    [
        lambda: [Residual(nn.Conv2d(2, 2, 1), nn.BatchNorm2d(2)), nn.ReLU()],
        lambda: [nn.BatchNorm2d(2), shifted(nn.ReLU)()],
        lambda: [shifted(nn.BatchNorm2d)(2), nn.ReLU()],
        lambda: [nn.BatchNorm2d(2), shifted(nn.Identity)(), nn.ReLU()],
    ],
)
def test_a_child_with_its_own_call_is_called(layers):
    model, x = nn.Sequential(*layers()).to(DEVICE, torch.float64), randn(2, 2, 2, 2)
    expected = model(x)
    assert not fuse(model).fused
    assert torch.equal(model(x), expected)


def adds_what_was_kept(self, x):
    y = self.a(self.body(x)).relu()
    return y if self.extra is None else y + self.extra


def by_a_hook(block):
    block.body[0].register_forward_hook(lambda _, __, out: setattr(block, "extra", out))


def by_a_pre_hook(block):
    block.body.register_forward_pre_hook(lambda _, args: setattr(block, "extra", 3))


class Reporter(nn.Module):
    def forward(self, x):
        self.parents[0].extra = x
        return x


def by_a_child(block):
    block.body[0] = Reporter()
    block.body[0].parents = [block]
    block.body.append(nn.Tanh()).register_forward_hook(lambda *_: None)


@pytest.mark.parametrize("keep", [by_a_hook, by_a_pre_hook, by_a_child])
@pytest.mark.parametrize("after_fusing", [False, True])
def test_an_attribute_may_be_set_during_the_forward(keep, after_fusing):
    plain = block_with(adds_what_was_kept)
    plain.body = nn.Sequential(nn.Tanh())
    fused = copy.deepcopy(plain)
    if after_fusing:
        assert fuse(fused).fused
    keep(plain), keep(fused)
    if not after_fusing:
        assert "a hook that may change it" in dict(fuse(fused).skipped)["a"]
    for _ in range(2):
        assert_acts_alike(plain, fused)
        plain.extra = fused.extra = None


def test_an_attribute_that_is_set_out_of_sight_is_an_error():
    block = block_with(adds_what_was_kept)
    block.body = nn.Sequential(nn.Tanh())
    reference = weakref.ref(block)
    block.body.register_forward_hook(lambda *_: setattr(reference(), "extra", 1))
    fuse(block)
    with pytest.raises(RuntimeError, match="changed extra; call unfuse"):
        block(randn(2, 2, 2, 2))


def residual_changed_later(self, x):
    r = self.conv(x)
    r += F.silu(self.a(x) + r)
    return r


def input_changed_later(self, x):
    y = F.hardswish(x + self.a(x * 2))
    x *= 3
    return y


def early_alias(self, x):
    mean = self.a.running_mean[:, None, None]
    y = self.a(self.conv(x))
    before = mean.clone()
    return y.relu() + before


def a_number_is_not_changed_in_place(self, x):
    first = second = x.shape[0]
    second += 1
    return self.a(x).relu() * first + second


@pytest.mark.parametrize(
    "forward",
    [
        residual_changed_later,
        input_changed_later,
        early_alias,
        a_number_is_not_changed_in_place,
        lambda self, x: (x.transpose(2, 3) + self.a(x)).relu().transpose(2, 3).view(-1),
        lambda self, x: self.a(x).relu() * (-2) ** len(x),
    ],
)
def test_layouts_later_writes_and_aliases(forward):
    plain = block_with(forward)
    fused = copy.deepcopy(plain)
    assert bool(fuse(fused).fused) == (forward is not early_alias)
    assert_acts_alike(plain, fused)


def test_a_child_that_shares_a_running_statistic_sees_it_move_first():
    block = block_with(lambda self, x: self.a(self.conv(x)) + self.shift(x))
    block.shift = nn.Conv2d(2, 2, 1)
    assert fuse(block).fused
    del block.shift.bias
    block.shift.register_buffer("bias", block.a.running_mean)
    assert "may use or change it" in dict(fuse(block).skipped)["a"]


def test_unpacking_too_many_values_is_still_an_error():
    def forward(self, x):
        _, _, length = x.shape
        return self.a(x).relu() / length

    block = block_with(forward)
    assert fuse(block).fused
    with pytest.raises(ValueError, match="too many values"):
        block(randn(2, 2, 2, 2))


def typed_at_a_prompt(*lines):
    scope = {"torch": torch, "COUNT": 0}
    exec("\n    ".join(["def forward(self, x):", *lines]), scope)
    return block_with(scope["forward"])


@pytest.mark.parametrize(
    ("line", "reason"),
    [
        ("if x.dtype is torch.float64: x = -x", "uses `is`"),
        ("if self.conv.bias is not None: x = -x", "uses `is`"),
        ("global COUNT; COUNT = 1", "assigns to a global"),
        ("import math", "ImportError"),
        ("with torch.no_grad(): x = -x", "`with` or `try`"),
    ],
)
def test_a_forward_with_no_source_file_is_left_alone_if_in_doubt(line, reason):
    assert reason in dict(fuse(typed_at_a_prompt(line, "return self.a(x).relu()")).skipped)["a"]


def test_a_forward_with_no_source_file_is_fused():
    lines = ["n, _, _, _ = x.shape", "x[0] = n", "y = self.counter(self.a(x).relu())"]
    lines += ["return x if y is None else y"]
    plain = typed_at_a_prompt(*lines)
    fused = copy.deepcopy(plain)
    assert fuse(fused).fused
    with launches():
        assert_acts_alike(plain, fused)
    fused.counter = type("Silent", (nn.Module,), {"forward": lambda self, x: None})()
    with pytest.raises(RuntimeError, match="no source file, and met None"):
        fused(randn(2, 2, 2, 2))
