"""Compares results with their float64 reference."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch
from torch import Tensor

# Relative to an element, plus as much again of the tensor's typical size, since sums cancel.
_TOLERANCES = {
    torch.float64: 1e-11,
    torch.float32: 2e-5,
    torch.float16: 2e-3,
    torch.bfloat16: 1.6e-2,
}


def assert_matches(found: Sequence[Tensor], wanted: Sequence[Tensor], dtype: torch.dtype) -> None:
    """Compare the results of a trial in `dtype` with those of its float64 reference."""
    tolerance = _TOLERANCES[dtype]
    for i, (ours, reference) in enumerate(zip(found, wanted, strict=True)):
        ours, reference = ours.to_dense().double(), reference.to_dense().double()
        typical = float(reference.nan_to_num(0, 0, 0).square().mean().sqrt().nan_to_num(0))
        torch.testing.assert_close(
            ours,
            reference,
            rtol=tolerance,
            atol=tolerance * typical,
            equal_nan=True,
            msg=lambda message, i=i: f"result {i}: {message}",  # type: ignore[misc]
        )


def relative_error(found: Sequence[Tensor], wanted: Sequence[Tensor]) -> float:
    """The worst of the results' errors, each as a share of its reference's norm."""
    errors = [0.0]
    for ours, reference in zip(found, wanted, strict=True):
        reference = reference.to_dense().double()
        error = (ours.to_dense() - reference).norm() / reference.norm().clamp_min(1e-300)
        errors.append(float(error.nan_to_num(math.inf)))
    return max(errors)


def allowed_error(dtype: torch.dtype) -> float:
    """For `relative_error`. Among millions of elements, a few round to the other side of a kink."""
    return _TOLERANCES[dtype] if dtype == torch.float64 else max(_TOLERANCES[dtype], 3e-3)
