"""With no core named, the emulator takes one that the model fits."""

import numpy as np
import pytest
import torch

import matloom
from matloom.tasks import cores


def test_the_emulator_grows_for_the_weights_and_then_for_an_input(monkeypatch):
    class Pooled(torch.nn.Linear):
        def forward(self, x):
            return super().forward(x).mean(1)

    torch.manual_seed(0)
    bundle = matloom.export_model(Pooled(200, 200), torch.randn(4, 6, 200))
    sizes = [{"memory_bytes": size << 10} for size in (32, 128, 1024)]
    monkeypatch.setattr(cores, "_GROWING_CORES", sizes)
    x = np.random.default_rng(0).normal(size=(1, 400, 200))
    with cores.FittedNet(bundle, "emu", None) as fitted:
        assert fitted.net.arch.memory_bytes == 128 << 10
        found = fitted.do(lambda net: net(x))
        assert fitted.net.arch.memory_bytes == 1024 << 10
    np.testing.assert_array_equal(found, matloom.connect("emu").load(bundle)(x))
    with pytest.raises(matloom.CapacityError):
        cores.FittedNet(bundle, "emu", sizes[0])
