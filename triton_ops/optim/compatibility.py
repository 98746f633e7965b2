"""Checks that a checkpoint is of this optimizer's rule, and fits its keys to PyTorch's."""

from __future__ import annotations

from collections.abc import Collection

from triton_ops.optim.options import DEFAULTS, Group

DECOUPLED = "decoupled_weight_decay"

# Each belongs to a rule whose state includes another rule's, so the state cannot tell them apart.
_DISTINGUISHING_KEYS = {"amsgrad", "anchor", "eps_mode", "lr_power", "momentum_decay"}
# The keys that some or all of PyTorch's groups lack, with their defaults.
_OUR_KEYS = {"eps_mode": "torch"} | {
    key: value for key, value in DEFAULTS.items() if key not in ("maximize", "differentiable")
}


def check_same_rule(
    optimizer: str,
    saved: Group,
    known: Collection[str],
    required: Collection[str],
    others: Collection[str],
) -> None:
    """Refuse a saved group of another rule. Keys that the user or a scheduler added may stay.

    `known` are the keys that this rule may have, and `others` more that show another rule.
    """
    if missing := [key for key in required if key not in saved]:
        problem = f"lacks {', '.join(missing)}"
    elif foreign := ({*_DISTINGUISHING_KEYS, *others} & saved.keys()) - {*known}:
        problem = f"has {', '.join(sorted(foreign))}"
    elif DECOUPLED not in known and saved.get("weight_decay") and not saved.get(DECOUPLED, True):
        problem = f"has weight_decay with {DECOUPLED}=False"
    else:
        return
    raise ValueError(
        f"{optimizer}: a group of the checkpoint {problem}; was it saved by another optimizer?"
    )


def drop_our_keys(group: Group, *, only_defaults: bool, keep: Collection[str]) -> None:
    """Remove the keywords that PyTorch's optimizer of the same name lacks."""
    for key, default in _OUR_KEYS.items():
        if key in group and key not in keep and not (only_defaults and group[key] != default):
            del group[key]
