"""Pictures that are padded to size, and boxes and masks that are mapped back."""

import numpy as np
import onnx
import pytest
import torch
from PIL import Image

from matloom import MatloomError
from matloom.data.description import Description
from matloom.data.detections import DETECTION, SEGMENTATION, find
from matloom.data.picture_recipe import PictureRecipe
from matloom.export.sources.detectors import of_ultralytics
from matloom.export.sources.models import open_model
from tests.export.onnx.onnx_files import from_nodes

RECIPE = PictureRecipe((32, 32), (0,) * 3, (1,) * 3, (32, 32), padding=114, antialiases=False)
DETECTOR = Description(pictures=RECIPE, labels=("cat", "dog"), task=DETECTION)
SEGMENTER = Description(pictures=RECIPE, labels=("sky", "road"), task=SEGMENTATION)
#: It becomes 16 by 32, under 8 rows of padding.
SIZE = 160, 320
#: A cat; the same cat again; a dog in the same place; a dog that is cut off; and nothing.
CANDIDATES = np.float32(
    [
        [10, 14, 8, 4, 0.9, 0.1],
        [10.2, 14, 8, 4, 0.8, 0.1],
        [10, 14, 8, 4, 0.1, 0.7],
        [30, 22, 8, 8, 0.0, 0.5],
        [20, 20, 4, 4, 0.2, 0.1],
    ]
)
FOUND = [
    ("cat", 0.9, 60, 40, 140, 80),
    ("dog", 0.7, 60, 40, 140, 80),
    ("dog", 0.5, 260, 100, 320, 160),
]


def rows(answers):
    return [(x["label"], round(x["score"], 3), *x["box"].values()) for x in answers]


@pytest.mark.parametrize(
    ("size", "inner", "top", "left"), [((70, 200), (11, 32), 10, 0), ((9, 5), (32, 18), 0, 7)]
)
def test_a_picture_is_padded_as_ultralytics_pads_it(size, inner, top, left):
    pixels = np.random.default_rng(0).integers(256, size=(*size, 3), dtype=np.uint8)
    planes = torch.tensor(pixels).permute(2, 0, 1)[None] / 255
    wanted = np.full((3, 32, 32), 114 / 255)
    resized = torch.nn.functional.interpolate(planes, inner, mode="bilinear")[0]
    wanted[:, top : top + inner[0], left : left + inner[1]] = resized
    np.testing.assert_allclose(RECIPE(Image.fromarray(pixels)), wanted, atol=1.01 / 255)


def test_each_kind_of_head_gives_boxes_in_the_pictures_own_pixels():
    assert rows(find([CANDIDATES.T], DETECTOR, SIZE, False)) == FOUND
    with_objectness = np.insert(CANDIDATES * [1, 1, 1, 1, 2, 2], 4, 0.5, axis=1)
    assert rows(find([with_objectness], DETECTOR, SIZE, False)) == FOUND
    selected = np.float32([[6, 12, 14, 16, 0.9, 0], [0, 0, 0, 0, 0, 0]])
    assert rows(find([selected], DETECTOR, SIZE, True)) == FOUND[:1]
    with pytest.raises(MatloomError, match=r"With 2 labels.*\(9, 50\)"):
        find([np.zeros((9, 50))], DETECTOR, SIZE, False)


def test_a_boxs_mask_is_cut_to_the_box():
    prototype = np.where(np.arange(8) < 3, 1.0, -1.0) * np.ones((1, 8, 1))
    (cat,) = find([np.append(CANDIDATES[0], 2)[:, None], prototype], DETECTOR, SIZE, False)
    assert cat["mask"].size == SIZE[::-1] and cat["mask"].getbbox() == (60, 40, 120, 80)


@pytest.mark.parametrize(
    "form",
    [
        lambda road: np.stack([1 - road, road]),
        lambda road: road[None] * 6.5 - 3.25,
        lambda road: road[None] * 0.8 + 0.1,
        lambda road: road.astype(np.int64),
    ],
    ids=["scores", "a logit", "a probability", "classes"],
)
def test_a_segmenters_masks_leave_out_the_padding(form):
    road = (np.arange(16) >= 9)[:, None] * np.ones(16)
    found = find([form(road)], SEGMENTER, SIZE, False)
    bounds = {each["label"]: each["mask"].getbbox() for each in found}
    assert bounds == {"sky": (0, 0, 320, 100), "road": (0, 100, 320, 160)}


def test_a_file_of_ultralytics_describes_itself(tmp_path):
    def described(**properties):
        model = onnx.load(path)
        onnx.helper.set_model_props(model, properties)
        onnx.save(model, path)
        return of_ultralytics(open_model(path).model, None)

    relu = onnx.helper.make_node("Relu", ["x"], ["y"])
    path = from_nodes(tmp_path / "m.onnx", [relu], [1, 3, 32, 32])
    assert described(stride="32", names="{0: 'cat', 1: 'dog'}", task="detect") == DETECTOR
    assert described(stride="32", names="{0: 'cat'}", task="pose").task is None
    assert described(stride="32", names="cat and dog") is None
