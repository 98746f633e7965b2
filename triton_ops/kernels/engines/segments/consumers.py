"""Lets an optimizer take the row gradients of a sparse table straight from the backward pass.

Nothing is stored on the parameter, so copies and pickles of it have no consumer.
"""

from __future__ import annotations

from collections.abc import Callable

from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from triton_ops.kernels.engines.segments.gradients import RowGradients

# Takes the table, its gradients from one lookup, and whether that lookup ran the kernels. Returns
# whether it took them; if not, the backward pass builds the sparse gradient as usual.
Consumer = Callable[[Tensor, RowGradients, bool], bool]

# From a table, by identity, to its consumer. A consumer that holds its table keeps it alive.
CONSUMERS = WeakIdKeyDictionary()


def consumed(table: Tensor | None, gradients: RowGradients, kernels: bool) -> bool:
    """Offer the gradients to the table's consumer, if it has one."""
    consumer: Consumer | None = None if table is None else CONSUMERS.get(table)
    return table is not None and consumer is not None and consumer(table, gradients, kernels)
