"""A 4 x 6 matrix times a 6 x 10 one, plus a bias row, exactly and on every target."""

import pytest
import torch

import matloom
from matloom import Arch

X = [[1, 3, 1, 2, 5, 6], [2, 3, 1, 5, 3, 1], [1, 2, 4, 4, 2, 3], [7, 8, 1, 3, 5, 9]]
WEIGHT = [
    [1, 2, 5, 6, 6, 2],
    [3, 3, 4, 4, 4, 4],
    [5, 5, 3, 2, 3, 5],
    [2, 6, 6, 4, 2, 6],
    [3, 3, 3, 6, 6, 3],
    [4, 5, 4, 7, 7, 6],
    [5, 6, 2, 8, 8, 7],
    [6, 7, 4, 6, 2, 4],
    [7, 8, 7, 4, 1, 7],
    [3, 6, 4, 5, 7, 2],
]
BIAS = [1, 2, 3, 4, 5, 6, 7, 8, 9, 10]
Y = [
    [67, 70, 75, 84, 80, 114, 130, 85, 102, 92],
    [64, 57, 55, 64, 74, 95, 108, 85, 84, 86],
    [68, 63, 59, 80, 71, 96, 101, 84, 99, 81],
    [95, 119, 147, 148, 128, 188, 219, 174, 209, 151],
]

CORES = {"ulx3s-85f": "ulx3s-85f", "4x4": Arch(rows=4, cols=4)}


@pytest.mark.parametrize(
    ("target", "core"),
    [
        *((target, "4x4") for target in ("emu", "verilator", "cxxrtl", "cocotb")),
        ("emu", "ulx3s-85f"),
        ("verilator", "ulx3s-85f"),
        pytest.param("cxxrtl", "ulx3s-85f", marks=pytest.mark.slow),
        pytest.param("cocotb", "ulx3s-85f", marks=pytest.mark.slow),
    ],
)
def test_worked_example(target, core):
    model, x = torch.nn.Linear(6, 10), torch.tensor(X, dtype=torch.float32)
    model.load_state_dict({"weight": torch.tensor(WEIGHT), "bias": torch.tensor(BIAS)})
    bundle = matloom.export_model(model, x)
    with matloom.connect(target, CORES[core]) as device:
        net = device.load(bundle)
        assert net(x).tolist() == Y
    assert (net.stats.macs, net.stats.saturations, net.stats.host_ops) == (240, 0, [])
    if target != "emu":
        with matloom.connect("verilator", CORES[core]) as device:
            reference = device.load(bundle)
            reference(x)
        assert net.stats.cycles == reference.stats.cycles > 0
