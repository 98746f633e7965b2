"""What runs on a GPU that is too old, or under `TRITON_INTERPRET`. The card is a mock."""

from types import SimpleNamespace

import pytest
import torch

import triton_ops
from triton_ops._runtime import devices, launch
from triton_ops._runtime.language import jit, tl

CUDA = torch.device("cuda", 0)


@pytest.fixture
def install_card(monkeypatch):
    def forget():
        devices.card_of.cache_clear()
        devices._facts.cache_clear()

    def install(major, minor, hip=None):
        card = SimpleNamespace(
            major=major,
            minor=minor,
            gcnArchName="gfx942:xnack-",
            warp_size=32,
            multi_processor_count=40,
        )
        monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
        monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: card)
        monkeypatch.setattr(torch.version, "hip", hip)
        forget()

    yield install
    forget()


@pytest.mark.parametrize(
    ("card", "wanted"),
    [
        ((6, 1), "torch"),
        ((7, 5), "torch"),
        ((8, 0), "triton"),
        ((12, 0), "triton"),
        ((7, 0, "6.4"), "triton"),
    ],
)
def test_auto_takes_the_plain_path_below_sm_80(card, wanted, install_card):
    install_card(*card)
    with triton_ops.use_backend("auto"):
        assert triton_ops.active_backend(CUDA) == wanted
    with triton_ops.use_backend("triton"):
        assert triton_ops.active_backend(CUDA) == "triton"


@jit
def narrow(source, target):
    tl.store(target, tl.load(source).to(tl.bfloat16))


def test_an_interpreted_launch_on_a_gpu_rounds_as_the_gpu_would(monkeypatch):
    monkeypatch.setattr(launch, "INTERPRETING", True)
    # Just under 1 + 2^-7: the unmended interpreter truncates it to 1.
    source, target = torch.tensor([1.0077]), torch.zeros(1, dtype=torch.bfloat16)
    call = launch.Launch(narrow, (1,), CUDA, (source, target), {}, ())
    launch.Launcher().run(call)
    assert target.item() == 1 + 2**-7
    with pytest.raises(RuntimeError, match="cannot follow pointers into GPU memory"):
        launch.Launcher().run(call._replace(indirect=[source]))
