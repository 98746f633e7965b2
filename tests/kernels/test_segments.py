"""The sort-then-sum engine, with a sink that shows every call."""

import pytest
import torch

from tests.support import DEVICE, launches, randn, relaid
from triton_ops._runtime.language import jit, tl
from triton_ops.kernels.engines.segments import RowGradients, dense_gradient, sum_rows


@jit
def _add_and_count(rows, columns, mask, sums, tables, width, SCALE: tl.constexpr):
    offsets = rows * width + columns
    tl.store(tables[0] + offsets, tl.load(tables[0] + offsets, mask) + SCALE * sums, mask)
    tl.store(tables[1] + offsets, tl.load(tables[1] + offsets, mask) + 1, mask)


def sums_and_calls(gradients):
    sums = torch.zeros(gradients.height, gradients.width, dtype=torch.float64, device=DEVICE)
    calls = torch.zeros_like(sums, dtype=torch.int32)
    with launches():
        sum_rows(gradients, _add_and_count, ((sums, calls), gradients.width, tl.constexpr(2)))
    return sums / 2, calls


def assert_sums(gradients, rows, terms):
    """`rows` and `terms` are those of the entries that count."""
    sums, calls = sums_and_calls(gradients)
    torch.testing.assert_close(sums, torch.zeros_like(sums).index_add_(0, rows, terms))
    touched = torch.bincount(rows, minlength=gradients.height) > 0
    assert torch.equal(calls, touched[:, None].expand_as(calls).int())
    plain_rows, plain_terms = gradients.entries()
    assert torch.equal(plain_rows[plain_rows >= 0], rows)
    torch.testing.assert_close(plain_terms[plain_rows >= 0].flatten(1), terms)


def indices_of(kind, count, height):
    indices = torch.randint(height, (count,), device=DEVICE)
    share = {"spread": 0.0, "hot": 0.8, "one": 1.0}[kind]
    return indices.masked_fill(torch.rand(count, device=DEVICE) < share, height // 2)


@pytest.mark.parametrize("kind", ["spread", "hot", "one"])
@pytest.mark.parametrize(("count", "width"), [(1, 3), (13, 20), (250, 1), (110, 4)])
def test_the_sink_gets_each_touched_row_once(kind, count, width):
    indices, values = indices_of(kind, count, 40), randn(count, width)
    assert_sums(RowGradients(indices, values, 40), indices, values)


def test_dropped_entries_never_reach_the_sink():
    indices = torch.randint(-3, 12, (60,), device=DEVICE)
    indices[:2] = torch.tensor([2**32 + 1, -(2**40)])
    sources, values, weights = torch.randint(-1, 5, (60,), device=DEVICE), randn(5, 3), randn(60)
    kept = (indices >= 0) & (indices < 9) & (indices != 4) & (sources >= 0)
    weights[~kept] = torch.nan
    gradients = RowGradients(indices, values, 9, 4, sources, weights)
    assert_sums(gradients, indices[kept], (values[sources] * weights[:, None])[kept])


@pytest.mark.parametrize("layout", ["transposed", "sliced"])
def test_every_tensor_has_its_own_strides(layout):
    indices = torch.randint(-7, 7, (4, 5), device=DEVICE, dtype=torch.int32)
    values, weights = randn(4, 5, 2, 4), randn(4, 1).expand(4, 5)
    gradients = RowGradients(
        relaid(indices, layout), relaid(values, layout), 7, weights=weights, wraps=True
    )
    terms = (values * weights[..., None, None]).reshape(20, 8)
    assert_sums(gradients, indices.flatten().long() % 7, terms)


@pytest.mark.parametrize(("count", "dim"), [(30, 0), (30, 1), (30, 2), (1, 0), (0, 1)])
def test_the_dense_gradient_is_zero_in_other_rows(count, dim):
    indices, values = indices_of("spread", count, 50), randn(count, 3, 8)
    found = dense_gradient(RowGradients(indices, values, 50), dim)
    assert found.is_contiguous()
    wanted = values.new_zeros(50, 3, 8).index_add_(0, indices, values)
    torch.testing.assert_close(found, wanted.movedim(0, dim))


@jit
def _store_total(rows, columns, mask, sums, total):
    tl.store(total + rows * 0 + columns, sums, mask)


@pytest.mark.real_blocks
def test_one_hot_row_is_shared_among_programs_whatever_the_height():
    values, seen = torch.ones(20_000, 1, dtype=torch.bfloat16, device=DEVICE), []
    for height in (10, 10**9):
        total = torch.zeros(1, device=DEVICE)
        indices = torch.full((20_000,), height - 1, device=DEVICE)
        with launches() as records:
            sum_rows(RowGradients(indices, values, height), _store_total, (total,))
        assert total.item() == 20_000
        seen.append(records)
    assert seen[0] == seen[1]
    assert seen[0][1].grid[0] >= 5
