"""DETR, whose bundle takes pictures of any size."""

import json
import os

import numpy as np
import pytest
import sklearn.datasets
import torch
import transformers
from PIL import Image

import matloom
from matloom.spec.model.selection.arrays import overlaps
from tests import with_timm

pytestmark = pytest.mark.slow


def test_a_small_one_takes_what_its_processor_gives(tmp_path):
    torch.manual_seed(0)
    backbone = transformers.ResNetConfig(embedding_size=8, hidden_sizes=[8, 8], depths=[1, 1])
    settings = {"d_model": 16, "num_queries": 5, "num_labels": 3, "init_std": 0.2}
    for part in ("encoder", "decoder"):
        settings |= {f"{part}_layers": 1, f"{part}_ffn_dim": 16, f"{part}_attention_heads": 2}
    config = transformers.DetrConfig(backbone_config=backbone, **settings)
    model = transformers.DetrForObjectDetection(config)
    processor = transformers.DetrImageProcessorPil(size={"shortest_edge": 40, "longest_edge": 60})
    for each in (model, processor):
        each.save_pretrained(tmp_path)
    wide, other = map(Image.fromarray, sklearn.datasets.load_sample_images().images)
    bundle = matloom.export_model(f"hf:{tmp_path}", [wide], outputs=["logits", "pred_boxes"])
    assert bundle.graph.output_batch_axes == (0, 0)
    padded = processor([other, wide.crop((0, 0, 300, 400))], return_tensors="pt")
    assert not padded.pixel_mask.all()
    with matloom.connect("emu") as device:
        assert matloom.compare(model, device.load(bundle), dict(padded)).passed


def test_the_pretrained_one_detects_what_it_does_in_pytorch():
    """Through transformers' pipeline, with no calibration."""
    site = with_timm.site()
    folder = os.path.join(os.path.dirname(sklearn.datasets.__file__), "images")
    photographs = [
        site / "matplotlib/mpl-data/sample_data/grace_hopper.jpg",
        *(site / "skimage/data" / name for name in ("motorcycle_left.png", "chelsea.png")),
        *(os.path.join(folder, name) for name in ("china.jpg", "flower.jpg")),
    ]
    printed = with_timm.python("-m", "tests.detectors.detr", *photographs)
    results = list(map(json.loads, printed.splitlines()))
    assert len(results) == 5 and not any(each["host_ops"] for each in results)
    best = [
        best_overlap(detection, each[other])
        for each in results
        for own, other in (("theirs", "ours"), ("ours", "theirs"))
        for detection in each[own]
        if detection[1] > 0.9
    ]
    print(*results, f"{len(best)} detections, whose least overlap is {min(best):.3f}", sep="\n")
    assert min(best) > 0.9


def best_overlap(detection, others):
    label, _, box = detection
    boxes = np.reshape([each[2] for each in others if each[0] == label], (-1, 4))
    return overlaps(np.array(box), boxes).max(initial=0)
