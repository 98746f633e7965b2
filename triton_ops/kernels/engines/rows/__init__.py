"""The row engine: statistics of rows, what follows from them, and running sums.

A *row* is the set of elements that reduce together, however they lie in memory.
`docs/row-engine.md` explains it with an example.
"""

from triton_ops.kernels.engines.rows.plan import (
    Preparation,
    RowReduction,
    RowTensors,
    allocate_state,
    reduce_rows,
    reduced_shape,
    scan_into,
)

__all__ = [
    "Preparation",
    "RowReduction",
    "RowTensors",
    "allocate_state",
    "reduce_rows",
    "reduced_shape",
    "scan_into",
]
