"""Pretrained models that need repairs. `pytest --slow -s` on this file prints the figures.

Cycles are the scheduler's estimate for one sample on the ECPIX-5.
"""

import numpy as np
import pytest
import torch
import transformers
from sklearn.datasets import load_sample_images

import matloom
from matloom.export.exporter import export_model
from matloom.export.sources import builtin
from matloom.export.sources.models import load_model
from matloom.host.forecast import forecast
from matloom.spec.core.arch import resolve_arch
from tests import test_pretrained, test_pretrained_sound, with_timm
from tests.export.checks import decibels, leaves
from tests.test_pretrained_sound import RATE, about_the_mean, recordings

pytestmark = pytest.mark.slow

CORE = "ecpix5-85f"


def check_encoder(model, calibration, unseen):
    cycles = []

    def timer(graph):
        cycles.append(forecast(graph, resolve_arch(CORE), 1, 128).cycles)
        return CORE, cycles[-1]

    bundle = export_model(model, calibration, timer=timer)
    with matloom.connect("emu", CORE) as core, torch.no_grad():
        states = [each(**unseen)["last_hidden_state"] for each in (core.load(bundle), model)]
    real = unseen.get("attention_mask", torch.ones(states[0].shape[:2])).bool()
    ratio = decibels(*leaves([x[real] for x in states]))
    plain, repaired = cycles or (1, 1)
    print(f"{ratio:.1f} dB, for {repaired / plain - 1:.1%} more cycles: {cycles}")
    assert ratio >= 34 and repaired <= 1.05 * plain


def test_mpnet():
    """With the built-in texts, as a user has it who gives no option."""
    name = "sentence-transformers/all-mpnet-base-v2"
    description = load_model(f"hf:{name}").description
    parts = builtin.builtin_samples(description, builtin.CALIBRATION).parts
    calibration = [{key: torch.as_tensor(x) for key, x in part.items()} for part in parts]
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    unseen = dict(tokenizer(test_pretrained.sentences(20), padding=True, return_tensors="pt"))
    check_encoder(transformers.AutoModel.from_pretrained(name), calibration, unseen)


def test_the_encoder_of_whisper():
    name = "openai/whisper-tiny"
    extractor = transformers.AutoFeatureExtractor.from_pretrained(name)
    paths = test_pretrained_sound.CALIBRATION, test_pretrained_sound.UNSEEN
    sounds = (np.concatenate(list(recordings(each, pause=0.5))) for each in paths)
    batches = (dict(extractor(x, sampling_rate=RATE, return_tensors="pt")) for x in sounds)
    check_encoder(transformers.AutoModel.from_pretrained(name).encoder, *batches)


def crops(count):
    """Return parts of scikit-learn's two photographs, as ImageNet's classifiers take them."""
    random, pictures = np.random.default_rng(0), []
    for photo in load_sample_images().images * (count // 2):
        side = random.integers(200, 420)
        top, left = (random.integers(size - side) for size in photo.shape[:2])
        part = torch.tensor(photo[top : top + side, left : left + side]).permute(2, 0, 1) / 255
        pictures.append(torch.nn.functional.interpolate(part[None], 224, mode="bilinear"))
    mean, deviation = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])[..., None, None]
    return (torch.cat(pictures) - mean) / deviation


def check_classifier(name):
    import timm

    model, pictures = timm.create_model(name, pretrained=True).eval(), crops(12)
    bundle = matloom.export_model(model, pictures[:8])
    with matloom.connect("emu", CORE) as core, torch.no_grad():
        ratio = about_the_mean(*leaves([each(pictures[8:]) for each in (core.load(bundle), model)]))
    print(f"{name}: {ratio:.1f} dB.", bundle.repairs.partition("\n")[0])
    assert ratio >= 30


@pytest.mark.parametrize("name", ["mobilenetv3_small_100.lamb_in1k", "efficientnet_b0.ra_in1k"])
def test_a_classifier_with_gated_activations(name):
    script = f"from {__name__} import check_classifier; check_classifier({name!r})"
    print(with_timm.python("-c", script))
