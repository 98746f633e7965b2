"""The pass that only finds the gradients' norm. It must leave no gradient on any other tensor."""

from __future__ import annotations

import sys
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from triton_ops._runtime.devices import capturing
from triton_ops._runtime.torch_compat import fsdp_holds_gradients_back


class FirstPass:
    def __init__(self, model: nn.Module) -> None:
        # Importing FSDP takes a second, and no module can be one until somebody has.
        kind = getattr(sys.modules.get("torch.distributed.fsdp"), "FSDPModule", ())
        sharded = [module for module in model.modules() if isinstance(module, kind)]
        self._sharded: weakref.WeakSet[nn.Module] = weakref.WeakSet(sharded)
        # FSDP2 swaps a module's parameters during a pass, so the shards are listed now.
        self._shards = list(model.parameters()) if sharded else []

    def fsdp_accumulates(self) -> bool:
        return any(map(fsdp_holds_gradients_back, self._sharded))

    def run(self, loss: Tensor, backward: Callable[..., None], parameters: list[Tensor]) -> bool:
        """Returns false, with the graph intact, if it turns out to allow only one pass."""
        # Both passes must draw the same numbers, as for a hook that adds noise.
        gpus = [loss.device] * loss.is_cuda
        with torch.random.fork_rng(gpus, enabled=not capturing(loss.device)):
            if self._sharded:
                self._run_sharded(loss, backward, parameters)
                return True
            try:
                backward(
                    retain_graph=True, inputs=[p for p in parameters if p.requires_grad] or None
                )
            except RuntimeError as error:
                # `torch.compile` has planned for this pass to overwrite what the graph saved.
                if "donated buffers" in str(error):
                    return False
                raise
        return True

    def _run_sharded(
        self, loss: Tensor, backward: Callable[..., None], parameters: list[Tensor]
    ) -> None:
        # The graph's leaves are FSDP's gathered copies, which `inputs` cannot name.
        others = {*_leaves(loss), *self._shards}.difference(parameters)
        before = {leaf: leaf.grad for leaf in others}
        for leaf in others:
            leaf.grad = None
        try:
            backward(retain_graph=True)
        finally:
            for leaf, gradient in before.items():
                leaf.grad = gradient


def _leaves(loss: Tensor) -> list[Tensor]:
    seen: set[Any] = set()
    pending: list[Any] = [loss.grad_fn]
    while pending:
        if (node := pending.pop()) is not None and node not in seen:
            seen.add(node)
            pending += [earlier for earlier, _ in node.next_functions]
    return [node.variable for node in seen if hasattr(node, "variable")]
