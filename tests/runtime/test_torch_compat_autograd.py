"""The private name that nested forward-mode AD relies on."""

import torch
from torch.autograd import forward_ad

from triton_ops._runtime.torch_compat import set_forward_ad_enabled


def test_forward_mode_can_be_turned_off_and_on_again():
    with forward_ad.dual_level():
        x = forward_ad.make_dual(torch.ones(1), torch.ones(1))
        with set_forward_ad_enabled(False):
            off = 2 * x
            with set_forward_ad_enabled(True):
                on = 2 * x
        assert forward_ad.unpack_dual(off).tangent is None
        assert forward_ad.unpack_dual(on).tangent == 2
