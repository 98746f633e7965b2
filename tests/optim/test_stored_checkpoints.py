"""Checkpoints from release 0.1.0 load whole and go on as they did. Never write them again."""

import pickle

import pytest
import torch

from tests.optim.support import CONFIGS, RELEASED, snapshot, train
from tests.support import DEVICE, ROOT

FOLDER = ROOT / "tests/data/checkpoints"


@pytest.mark.parametrize("rule", RELEASED)
@pytest.mark.parametrize("rounding", ["nearest", "kahan", "stochastic"])
def test_a_stored_state_dict_resumes(rule, rounding):
    stored = torch.load(FOLDER / f"{rule}.pt", DEVICE, weights_only=True)[rounding]
    optimizer = CONFIGS[rule][0]([weights.requires_grad_() for weights in stored["weights"]])
    optimizer.load_state_dict(stored["state_dict"])
    loaded = optimizer.state_dict()
    torch.testing.assert_close(loaded["state"], stored["state_dict"]["state"], rtol=0, atol=0)
    assert stored["state_dict"]["param_groups"][0].items() <= loaded["param_groups"][0].items()
    # A distributed checkpoint must have every key of the groups in memory.
    assert optimizer.param_groups[0].keys() == stored["state_dict"]["param_groups"][0].keys()
    train(optimizer, 1, first=2)
    for found, wanted in zip(
        snapshot(optimizer)[0], stored["weights_after_next_step"], strict=True
    ):
        # Other random bits would still be close, so 16-bit weights must be the very same.
        exact = {"rtol": 0, "atol": 0} if wanted.itemsize == 2 else {}
        torch.testing.assert_close(found, wanted, **exact)


def test_stored_pickles_of_whole_optimizers_go_on():
    for rule, (optimizer, wanted) in pickle.loads((FOLDER / "pickled.pkl").read_bytes()).items():
        assert type(optimizer) is CONFIGS[rule][0]
        torch.testing.assert_close(train(optimizer, 1, first=2), wanted)
