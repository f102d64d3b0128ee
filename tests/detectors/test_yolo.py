"""Networks of YOLO's and U-Net's shapes, from pictures to boxes and masks."""

import numpy as np
import pytest
import torch
from PIL import Image

import matloom
from matloom.data.description import Description
from matloom.data.detections import find
from matloom.data.tables.file import TableFile
from matloom.host.forecast import forecast
from matloom.pipelines.answering import AnswerRun
from matloom.spec.core.arch import PRESETS
from matloom.spec.model.accuracy import decibels
from matloom.support.errors import MatloomError
from tests.detectors.networks import TinyYolo, UNet, Yolo, crops, settled


def accuracy(wanted, found):
    """About the mean, which is no signal."""
    return decibels(np.var(wanted), np.mean(np.square(found - wanted))).item()


def exported(kind, folder, **options):
    """Return a model, its bundle's description, and a wide picture that the calibration lacks."""
    torch.manual_seed(0)
    calibration = crops(8, 32, seed=0)
    model = settled(kind(), calibration).requires_grad_(False)
    pixels = (crops(1, 96, seed=1)[0, :, :60].permute(1, 2, 0) * 255).byte().numpy()
    Image.fromarray(pixels).save(folder / "photo.png")
    bundle = matloom.export_model(model, calibration, picture_size=32, mean=0, **options)
    bundle.save(folder / "m.loom")
    return model, Description.from_metadata(bundle.metadata), Image.fromarray(pixels)


def wanted_answers(model, description, picture):
    outputs = model(torch.tensor(description.pictures(picture))[None])
    return find(outputs.numpy(), description, (picture.height, picture.width), False)


def test_run_gives_a_detectors_boxes(cli, tmp_path):
    options = {"task": "object-detection", "labels": ["cat", "dog", "bird"]}
    wanted = wanted_answers(*exported(TinyYolo, tmp_path, **options))
    printed = cli("run", tmp_path / "m.loom", tmp_path / "photo.png", "--json").json
    (found,) = printed["answers"]
    assert len(wanted) > 1 and abs(len(found) - len(wanted)) <= 1
    for theirs in wanted[:2]:
        boxes = [each["box"] for each in found if each["label"] == theirs["label"]]
        assert pytest.approx(theirs["box"], abs=1) in boxes
    assert "NonMaxSuppression" in str(printed)


@pytest.mark.slow
def test_a_unet_gives_masks_of_the_pictures_size(tmp_path):
    parts = exported(lambda: UNet(3), tmp_path, task="image-segmentation")
    wanted = {each["label"]: np.asarray(each["mask"]) for each in wanted_answers(*parts)}
    bundle = matloom.load(tmp_path / "m.loom")
    with matloom.connect("emu") as device:
        job = AnswerRun(bundle, "image-segmentation", TableFile.of(tmp_path / "photo.png"))
        (found,) = job.run(device.load(bundle)).answers
    assert len(wanted) > 1 and [each["label"] for each in found] == list(wanted)
    for each in found:
        assert each["mask"].size == (96, 60)
        assert np.mean(np.asarray(each["mask"]) == wanted[each["label"]]) > 0.98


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
    assert boxes > 35 and scores > 35 and net.stats.host_ops == []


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
