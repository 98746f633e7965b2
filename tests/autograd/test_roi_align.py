"""RoI align against torchvision's."""

import subprocess
import sys

import pytest
import torch
import torchvision

import triton_ops
from tests.support import DEVICE, INF, NAN, ROOT, assert_same_as, launches, randn, tensor
from triton_ops import roi_align
from triton_ops._runtime.launch import launching_with
from triton_ops.perf.audit.compiling import LaunchList

# For two maps of 7×10, in no order of image.
BOXES = [
    [1, 0.3, 0.6, 8.2, 5.9],
    [0, 2.0, 1.0, 6.0, 5.0],  # Samples exactly on pixels.
    [1, -3.0, -2.5, 3.1, 2.2],  # Over the edges.
    [0, 7.5, 4.5, 12.5, 9.5],
    [1, 4.1, 3.2, 4.3, 3.3],  # Smaller than a pixel.
    [0, 3.0, 3.0, 3.0, 3.0],  # Empty.
    [0, 8.3, 5.1, 1.2, 0.7],  # Inverted.
    [1, 20.0, 20.0, 22.0, 23.0],  # Off the map.
]


@pytest.fixture(params=["triton", "torch"])
def backend(request):
    with triton_ops.use_backend(request.param), launches(request.param == "triton"):
        yield request.param


def like_torchvision(x, boxes, *options):
    assert_same_as(
        lambda x: roi_align(x, boxes, *options),
        lambda x: torchvision.ops.roi_align(x, boxes, *options),
        x,
    )


@pytest.mark.real_blocks
@pytest.mark.parametrize(
    ("size", "scale", "ratio", "aligned"),
    [((2, 3), 1.0, 2, True), (2, 1.0, -1, False), ((1, 6), 0.7, 1, False), ((3, 2), 1.3, 0, True)],
    ids=str,
)
def test_matches_torchvision(size, scale, ratio, aligned, backend):
    boxes = tensor(BOXES, torch.float64)
    if aligned and ratio <= 0:
        # torchvision's CPU kernel cannot size its table for an inverted box's samples.
        boxes = boxes[boxes[:, 3] >= boxes[:, 1]]
    like_torchvision(randn(2, 3, 7, 10, grad=True), boxes, size, scale, ratio, aligned)


@pytest.mark.parametrize("aligned", [False, True])
def test_samples_exactly_one_pixel_off_the_map_still_count(aligned, backend):
    boxes = tensor([[0, -2, -2, 0, 0], [0, 4, 3, 6, 5]], torch.float64)
    boxes[:, 1:] += 0.5 * aligned
    like_torchvision(randn(1, 1, 4, 5, grad=True), boxes, 1, 1.0, 1, aligned)


def test_more_boxes_and_bins_than_a_block_holds():
    boxes = tensor([[i % 3 > 0, 0.2 * i, 0.1, 2.5, 0.4 * i + 1] for i in range(7)], torch.float64)
    with launches():
        like_torchvision(randn(3, 1, 3, 3, grad=True), boxes, (2, 5), 1.0, 1)


def test_a_list_of_boxes(backend):
    boxes = [tensor(BOXES, torch.float64)[:n, 1:] for n in (1, 0, 2)]
    like_torchvision(randn(3, 1, 4, 4, grad=True), boxes, 2, 0.5)


def test_a_list_of_16_bit_boxes_counts_past_256_images():
    x = torch.arange(258, device=DEVICE).float().view(-1, 1, 1, 1)
    boxes = [tensor([[0, 0, 1, 1]], torch.bfloat16)[: i == 257] for i in range(258)]
    assert roi_align(x, boxes, 1).item() == 257


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_16_bit_features_keep_their_boxes_precision_under_autocast(dtype, backend):
    x = (torch.arange(1200, device=DEVICE) % 2).to(dtype).view(1, 1, 1, -1)
    with torch.autocast(DEVICE.type, dtype):
        out = roi_align(x, tensor([[0, 1100.25, 0, 1101.25, 1]]), 1, 1.0, 1, True)
    assert (out.dtype, out.item()) == (dtype, 0.25)


@pytest.mark.real_blocks
def test_the_gradient_is_summed_in_float32(backend):
    x = torch.zeros(1, 1, 1, 1, dtype=torch.bfloat16, device=DEVICE, requires_grad=True)
    out = roi_align(x, tensor([[0, 0, 0, 1, 1]] * 9), 1, 1.0, 1, True)
    out.backward(tensor([256] + [1] * 8, torch.bfloat16).view_as(out))
    assert x.grad.item() == 264


def test_an_infinity_reaches_only_what_it_has_weight_on(backend):
    x = tensor([[[[1, INF, 3, 4]]]], grad=True)
    out = roi_align(x, tensor([[0, 0, 0, 4, 1]]), (1, 4), 1.0, 1, True)
    out.backward(out.detach())
    assert out.tolist() == x.grad.tolist() == x.tolist()


def test_a_box_that_is_not_finite_gives_nan_and_no_gradient(backend):
    x = randn(1, 1, 3, 3, grad=True)
    out = roi_align(x, tensor([[0, 0, 0, INF, 2], [0, 0, NAN, 2, 2]]), 2)
    out.backward(torch.ones_like(out))
    assert out.isnan().all()
    assert not x.grad.any()


@pytest.mark.real_blocks
def test_a_vast_box_costs_no_more_than_the_map(backend):
    """Its one bin has 10¹² samples, a pixel apart, of which 5×5 lie within a pixel of the map."""
    x = torch.ones(1, 1, 4, 4, dtype=torch.float64, device=DEVICE, requires_grad=True)
    out = roi_align(x, tensor([[0, -5e5, -5e5, 5e5, 5e5]]), 1)
    out.backward(torch.ones_like(out))
    assert out.item() == pytest.approx(25e-12, rel=1e-9, abs=0)
    assert x.grad.sum().item() == pytest.approx(25e-12, rel=1e-9, abs=0)


def test_no_boxes(backend):
    x = randn(1, 2, 3, 3, grad=True)
    out = roi_align(x, tensor([]).view(0, 5), 2)
    out.sum().backward()
    assert out.shape == (0, 2, 2, 2)
    assert not x.grad.any()


@pytest.mark.real_blocks
def test_batched_gradients_and_boxes_that_want_one(backend):
    x, boxes = randn(1, 1, 3, 3, grad=True), tensor(BOXES[1:2], torch.float64, grad=True)
    pool = triton_ops.autograd.RoiAlign.apply
    assert torch.autograd.gradcheck(
        lambda x: pool(x, boxes, 2, 0.4), x, fast_mode=True, check_batched_grad=True
    )
    assert torch.autograd.gradgradcheck(lambda x: pool(x, boxes, 2, 0.4), x, fast_mode=True)
    assert torch.autograd.grad(pool(x, boxes, 2).sum(), boxes, allow_unused=True) == (None,)


@pytest.mark.real_blocks
def test_compiles_with_any_number_of_boxes():
    def pool(x, boxes):
        return roi_align(x, [boxes], 2, 0.5)

    torch._dynamo.reset()
    compiled = torch.compile(pool, fullgraph=True, dynamic=True, backend="aot_eager")
    for count in (2, 3):
        assert_same_as(compiled, pool, randn(1, 2, 4, 5, grad=True), tensor(BOXES)[:count, 1:])


def test_the_backward_pass_needs_five_integers_a_box_and_two_an_image():
    class Allocations(LaunchList):
        sizes = ()

        def allocated(self, tensor, *, filled):
            self.sizes += (tensor.nbytes,)

    x = torch.empty(8, 256, 200, 304, device="meta", memory_format=torch.channels_last)
    out = roi_align(x.requires_grad_(), torch.empty(4096, 5, device="meta"), 7)
    with launching_with(allocations := Allocations()):
        (dx,) = torch.autograd.grad(out, x, torch.empty_like(out))
    assert sum(allocations.sizes) == x.nbytes + 4 * (5 * 4096 + 2 * 8)
    assert dx.stride() == x.stride()


@pytest.mark.parametrize("index", [-1, 2, NAN, INF])
@pytest.mark.parametrize("name", ["triton", "torch"])
def test_a_bad_batch_index_raises_on_the_cpu(index, name, checker):
    with triton_ops.use_backend(name), pytest.raises(IndexError, match=r"batch index .* \[0, 2\)"):
        roi_align(
            torch.zeros(2, 1, 3, 3), torch.tensor([[0, 0, 0, 1, 1.0], [index, 0, 0, 1, 1]]), 2
        )
    assert not checker.records


@pytest.mark.parametrize("index", [-1, 2, NAN])
def test_the_kernels_touch_nothing_for_a_bad_batch_index(index, monkeypatch):
    """A GPU has only the kernels' own guards, so they are run here without the CPU's check."""
    monkeypatch.setattr("triton_ops.kernels.roi_align.ops.check_indices", lambda *_: None)
    monkeypatch.setattr("triton_ops.kernels.roi_align.plan.ASSERTING", {})
    x = torch.ones(2, 1, 2, 2, requires_grad=True)
    out = roi_align(x, torch.tensor([[index, 0, 0, 1, 1], [1, 0, 0, 1, 1.0]]), 1)
    out.sum().backward()
    assert out.flatten().tolist() == x.grad.sum((1, 2, 3)).tolist() == [0, 1]


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x, b: roi_align(x[0], b, 2), RuntimeError, r"input must be \(N, C, H, W\)"),
        (lambda x, b: roi_align(x.long(), b, 2), NotImplementedError, "input has dtype int64"),
        (lambda x, b: roi_align(x, b.long(), 2), NotImplementedError, "boxes has dtype int64"),
        (lambda x, b: roi_align(x, b[:, 1:], 2), AssertionError, r"boxes must have shape \(K, 5\)"),
        (lambda x, b: roi_align(x, [b], 2), AssertionError, r"boxes\[0\] must have shape \(K, 4\)"),
        (lambda x, b: roi_align(x, b.to("meta"), 2), RuntimeError, "boxes is on meta"),
        (lambda x, b: roi_align(x, b, (2, 0)), RuntimeError, "output_size must be at least 1"),
        (lambda x, b: roi_align(x, b, 2, 1.0, 1.5), TypeError, "sampling_ratio"),
    ],
)
def test_bad_input(call, error, message, checker):
    with pytest.raises(error, match=message):
        call(randn(2, 1, 3, 3), tensor(BOXES))
    assert not checker.records


def test_neither_backend_needs_torchvision():
    script = """
import sys
sys.modules["torchvision"] = None
import torch, triton_ops
for name in ("triton", "torch"):
    x = torch.ones(1, 1, 2, 2, requires_grad=True)
    with triton_ops.use_backend(name):
        triton_ops.roi_align(x, torch.tensor([[0, 0, 0, 1, 1.0]]), 1).sum().backward()
    assert x.grad.sum() == 1
"""
    subprocess.run([sys.executable, "-c", script], cwd=ROOT, check=True)
