"""Where a GPU computes differently from the interpreter: TF32, autocast, NaNs and shared lanes."""

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import triton_ops
from tests.gpu.support import GPU_MARKS, normal, own_process
from tests.products import fp32_precision
from tests.support import DEVICE, NAN, tensor
from triton_ops import optim

pytestmark = GPU_MARKS

PRODUCTS = {
    "matmul": (torch.matmul, [(256, 256), (256, 256)]),
    "conv2d": (F.conv2d, [(8, 64, 16, 16), (64, 64, 3, 3)]),
}


def product_three_ways(name):
    """Ours, PyTorch's, and the product in float64."""
    reference, shapes = PRODUCTS[name]
    a, b = (normal(*shape) for shape in shapes)
    return getattr(triton_ops, name)(a, b), reference(a, b), reference(a.double(), b.double())


@pytest.mark.parametrize("name", PRODUCTS)
def test_tf32_shrinks_a_product_no_more_than_pytorchs(name):
    with (
        fp32_precision(torch.backends.cuda.matmul, "tf32"),
        fp32_precision(torch.backends.cudnn.conv, "tf32"),
    ):
        *results, exact = product_three_ways(name)
    ours, theirs = (abs((each * exact).sum() / exact.square().sum() - 1) for each in results)
    assert ours < theirs + 1e-4


@own_process()
def test_every_way_to_set_tf32_acts_as_in_pytorch():
    def check():
        for name in PRODUCTS:
            *results, exact = product_three_ways(name)
            ours, theirs = (bool((each - exact).norm() > 5e-5 * exact.norm()) for each in results)
            assert ours == theirs, f"{name} uses TF32: ours {ours}, PyTorch's {theirs}"

    check()
    torch.backends.cudnn.allow_tf32 = False
    check()
    for precision in ("tf32", "ieee"):
        torch.backends.fp32_precision = precision
        check()
    for precision in ("high", "highest"):
        torch.set_float32_matmul_precision(precision)
        check()


# PyTorch's operator, and its arguments: "half" and "image" are bfloat16, the others float32.
UNDER_AUTOCAST = {
    "softmax": (F.softmax, "half", 1),
    "log_softmax": (F.log_softmax, "half", 1),
    "cumsum": (torch.cumsum, "half", 1),
    "reciprocal": (torch.reciprocal, "half"),
    "mean": (torch.mean, "half"),
    "var": (torch.var, "half"),
    "xlogy": (torch.xlogy, "half", "positive"),
    "cross_entropy": (F.cross_entropy, "half", "classes"),
    "nll_loss": (F.nll_loss, "half", "classes"),
    "huber_loss": (F.huber_loss, "half", "single"),
    "smooth_l1_loss": (F.smooth_l1_loss, "half", "single"),
    "triplet_margin_loss": (F.triplet_margin_loss, "half", "single", "single"),
    "linear": (F.linear, "single", "weight"),
    "conv2d": (F.conv2d, "image", "filters"),
    "batch_norm": (F.batch_norm, "image", None, None, "scale", "scale", True),
    "adaptive_avg_pool2d": (F.adaptive_avg_pool2d, "image", 1),
    "lstm_cell": (torch.lstm_cell, "half", "state", "gates", "gates"),
    "rnn_cell": (torch.rnn_tanh_cell, "half", "single", "weight", "weight"),
}
OPERANDS = {
    "half": lambda: normal(8, 16).bfloat16().requires_grad_(),
    "positive": lambda: normal(8, 16).abs().bfloat16(),
    "image": lambda: normal(2, 4, 8, 8).bfloat16().requires_grad_(),
    "single": lambda: normal(8, 16),
    "state": lambda: (normal(8, 16), normal(8, 16)),
    "weight": lambda: normal(16, 16, requires_grad=True),
    "gates": lambda: normal(64, 16, requires_grad=True),
    "filters": lambda: normal(4, 4, 3, 3),
    "scale": lambda: normal(4),
    "classes": lambda: torch.arange(8, device=DEVICE),
}


@pytest.mark.parametrize("name", UNDER_AUTOCAST)
@pytest.mark.parametrize("backend", ["auto", "torch"])
def test_autocast_gives_pytorchs_dtype_and_values(backend, name):
    reference, *arguments = UNDER_AUTOCAST[name]
    arguments = [OPERANDS[each]() if each in OPERANDS else each for each in arguments]
    with torch.autocast(DEVICE.type, torch.bfloat16), triton_ops.use_backend(backend):
        found, wanted = getattr(triton_ops, name)(*arguments), reference(*arguments)
    assert_close(found, wanted, rtol=0.05, atol=0.1)
    (found[0] if name == "lstm_cell" else found).sum().backward()
    assert all(t.grad is not None for t in arguments if getattr(t, "requires_grad", False))


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        *((name, lambda x: [x]) for name in ("relu", "relu6", "hardsigmoid")),
        *((name, lambda x: [x]) for name in ("tanh", "cos", "reciprocal")),
        ("maximum", lambda x: [x, x.roll(1)]),
        ("xlogy", lambda x: [torch.ones_like(x), x]),
        ("amax", lambda x: [x.view(2, 4), 1]),
        ("max_pool2d", lambda x: [x.repeat(2).view(1, 1, 4, 4), 2]),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_nans_and_subnormals_survive(name, arguments):
    """A GPU's maximum drops a NaN, and its approximate functions flush subnormals to zero."""
    inputs = arguments(tensor([NAN, 1e-40, -1e-40, 0, 1, -90, 3e38, 1e-38]))
    wanted = (getattr(F, name, None) or getattr(torch, name))(*inputs)
    assert_close(getattr(triton_ops, name)(*inputs), wanted, rtol=1e-5, atol=3e-45, equal_nan=True)


@pytest.mark.parametrize(
    ("width", "dtype"), [(1, torch.float32), (3, torch.bfloat16), (8, torch.bfloat16)], ids=str
)
def test_narrow_sparse_rows_are_updated_once(width, dtype):
    """Several threads hold each element of a tile this small, and the update is in place."""
    first = normal(5000, width).to(dtype)
    rows = torch.randint(len(first), (1, 20_000), device=DEVICE)
    values = normal(20_000, width).to(dtype)

    def after_ten_steps(backend):
        weight = first.clone()
        weight.grad = torch.sparse_coo_tensor(rows, values, first.shape, check_invariants=False)
        optimizer = optim.AdamW([weight], lr=0.1, rounding="kahan")
        with triton_ops.use_backend(backend):
            for _ in range(10):
                optimizer.step()
        state = optimizer.state[weight]
        exact_weight = weight.float() + state.get("compensation", 0)
        return exact_weight, state["exp_avg"], state["exp_avg_sq"], state["step"]

    assert_close(after_ten_steps("auto"), after_ten_steps("torch"), rtol=1e-3, atol=2e-3)
