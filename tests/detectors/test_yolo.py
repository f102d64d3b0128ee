"""Networks of YOLO's and U-Net's shapes, from pictures to boxes and masks."""

import numpy as np
import pytest
import torch

import matloom
from matloom.host.forecast import forecast
from matloom.spec.core.arch import PRESETS
from matloom.spec.model.accuracy import decibels
from matloom.support.errors import MatloomError
from tests.detectors.networks import Yolo, crops, settled


def accuracy(wanted, found):
    """About the mean, which is no signal."""
    return decibels(np.var(wanted), np.mean(np.square(found - wanted))).item()


@pytest.fixture(scope="module")
def full_size():
    torch.manual_seed(0)
    calibration = crops(8, 320, seed=0)
    model = settled(Yolo(), calibration).requires_grad_(False)
    return model, matloom.export_model(model, calibration), crops(3, 320, seed=1)


@pytest.mark.slow
def test_yolov8_at_320(full_size):
    model, bundle, x = full_size
    with matloom.connect("emu", arch="ecpix5-85f") as device:
        net = device.load(bundle)
        found, wanted = net(x.numpy()), model(x).numpy()
    boxes, scores = (
        accuracy(wanted[:, part], found[:, part]) for part in (slice(4), slice(4, None))
    )
    print(f"Boxes {boxes:.1f} dB, scores {scores:.1f} dB. {bundle.repairs}")
    assert min(boxes, scores) > 35 and net.stats.host_ops == []


@pytest.mark.slow
def test_the_boards_that_it_fits(full_size):
    fitting = set()
    for name, arch in PRESETS.items():
        try:
            cycles = forecast(full_size[1].graph, arch, 1, 1).cycles
        except MatloomError as error:
            print(f"{name}: {error}")
        else:
            fitting.add(name)
            print(f"{name}: {cycles:,} cycles, {cycles / arch.clock_mhz / 1000:.0f} ms", flush=True)
    assert fitting >= {"ecpix5-85f", "ulx3s-85f", "kv260"}


@pytest.mark.slow
def test_it_is_exact_on_the_rtl(full_size):
    _, bundle, x = full_size
    results = []
    for target in ("emu", "verilator"):
        with matloom.connect(target, arch="ecpix5-85f") as device:
            net = device.load(bundle)
            results.append(net(x[:1].numpy()))
    print(net.stats)
    np.testing.assert_array_equal(*results)
