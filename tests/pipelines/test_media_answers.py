"""Tiny models of pictures and of sound, with no calibration, against transformers."""

import copy
import io
import json
import shutil
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from PIL import Image

import matloom
from matloom.data.recordings import read_recording
from matloom.export.sources.models import load_model
from matloom.pipelines.drawing import draw
from tests.pipelines.test_text_answers import assert_alike
from tests.test_speech import whisper  # noqa: F401

SPEECH = Path(__file__).parent.parent / "speech" / "thanks.flac"
LABELS = {0: "cat", 1: "dog", 2: "eel"}
BLOCKS = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}


@pytest.fixture(autouse=True)
def photo(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)
    blots = np.random.default_rng(0).integers(256, size=(3, 4, 3), dtype=np.uint8)
    picture = Image.fromarray(blots).resize((160, 120))
    picture.save("photo.png")
    return picture


def export(cli, *parts, options=()):
    for part in parts:
        part.save_pretrained("model")
    outcome = cli("export", "hf:model", "-o", "model.loom", *options)
    assert outcome.status == 0, outcome.err
    return outcome.out


def test_a_picture_gets_its_classes(photo, cli, monkeypatch):
    sizes = {"embedding_size": 4, "hidden_sizes": [4], "depths": [1], "layer_type": "basic"}
    model = transformers.ResNetForImageClassification(
        transformers.ResNetConfig(**sizes, id2label=LABELS)
    )
    summary = export(cli, model, transformers.ViTImageProcessorPil(size={"height": 8, "width": 8}))
    for words in ("held back", "pixel_values", "logits", " dB", "ulx3s-85f", "(1, 3, 8, 8)"):
        assert words in summary
    assert "int8" not in summary

    wanted = transformers.pipeline("image-classification", "model")(photo)
    pipe = matloom.pipeline("model.loom")
    assert_alike(pipe(photo), wanted)
    net = pipe.model.net
    np.testing.assert_array_equal(net([photo]).logits, net("photo.png").logits)
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(Path("photo.png").read_bytes())))
    outcome = cli("run", "model.loom", "-", "-o", "drawn.jpg", "--json")
    assert_alike(outcome.json["answers"], [wanted])
    assert Image.open("drawn.jpg").size == photo.size
    assert "also an input" in cli("run", "model.loom", "photo.png", "-o", "photo.png").err


def test_boxes_and_masks_are_drawn_where_they_are():
    mask = Image.new("L", (200, 100))
    mask.paste(255, (120, 20, 200, 100))
    box = {"xmin": 10, "ymin": 40, "xmax": 60, "ymax": 90}
    answers = [
        {"label": "cat", "score": 0.9, "box": box},
        {"label": "sky", "score": None, "mask": mask},
    ]
    draw(Image.new("RGB", mask.size, (9, 9, 9)), answers, Path("drawn.png"))
    is_drawn = (np.asarray(Image.open("drawn.png")) != 9).any(axis=2)
    assert is_drawn[40:91, [10, 60]].all() and is_drawn[90, 10:61].all()
    assert is_drawn[20:, 120:].all()
    assert not is_drawn[45:85, 15:55].any() and not is_drawn[:, 90:120].any()


@pytest.mark.slow
def test_segments(photo, cli):
    sizes = {"hidden_sizes": [8], "depths": [1], "sr_ratios": [1], "num_attention_heads": [1]}
    sizes |= {"patch_sizes": [3], "strides": [2], "mlp_ratios": [1], "num_encoder_blocks": 1}
    config = transformers.SegformerConfig(
        **sizes, decoder_hidden_size=8, id2label=LABELS, initializer_range=0.3
    )
    processor = transformers.SegformerImageProcessorPil(size={"height": 16, "width": 16})
    export(cli, transformers.SegformerForSemanticSegmentation(config), processor)
    wanted = transformers.pipeline("image-segmentation", "model")(photo)
    found = matloom.pipeline("model.loom")(photo)
    assert [each["label"] for each in found] == [each["label"] for each in wanted]
    for ours, theirs in zip(found, wanted, strict=True):
        assert np.mean(np.asarray(ours["mask"]) == np.asarray(theirs["mask"])) > 0.98
    [answers] = cli("run", "model.loom", "photo.png", "-o", "drawn.png", "--json").json["answers"]
    assert sum(each["share"] for each in answers) == pytest.approx(1)
    assert np.mean(np.asarray(Image.open("drawn.png")) != np.asarray(photo)) > 0.9


@pytest.mark.slow
def test_boxes(photo, cli):
    sizes = {"image_size": [16, 16], "patch_size": 8, "num_detection_tokens": 3}
    config = transformers.YolosConfig(
        **BLOCKS, **sizes, num_attention_heads=2, id2label=LABELS, initializer_range=0.2
    )
    model = transformers.YolosForObjectDetection(config)
    model.class_labels_classifier.layers[-1].bias.data[1] = 3
    torch.nn.init.normal_(model.vit.embeddings.detection_tokens, std=0.2)
    export(
        cli,
        model,
        transformers.YolosImageProcessorPil(size={"height": 16, "width": 16}, do_pad=False),
    )
    wanted = transformers.pipeline("object-detection", "model")(photo)
    found = matloom.pipeline("model.loom")(photo)
    assert wanted and [each["label"] for each in found] == [each["label"] for each in wanted]
    for ours, theirs in zip(found, wanted, strict=True):
        assert ours["box"] == pytest.approx(theirs["box"], abs=1)
    shown = cli("run", "model.loom", "photo.png", "-o", "drawn.png").out
    assert "dog  ({xmin}, {ymin}) to ({xmax}, {ymax})".format(**found[0]["box"]) in shown


@pytest.mark.slow
def test_speech_by_ctc(cli):
    letters = ["<pad>", "<s>", "</s>", "<unk>", "|", *"ABC"]
    Path("vocab.json").write_text(json.dumps({letter: n for n, letter in enumerate(letters)}))
    sizes = {"conv_dim": [8, 8], "conv_kernel": [80, 40], "conv_stride": [80, 40]}
    sizes |= {"num_conv_pos_embeddings": 4, "num_conv_pos_embedding_groups": 2}
    config = transformers.Wav2Vec2Config(
        **BLOCKS, **sizes, num_attention_heads=2, vocab_size=len(letters), initializer_range=0.3
    )
    parts = transformers.Wav2Vec2CTCTokenizer("vocab.json"), transformers.Wav2Vec2FeatureExtractor()
    # Random weights leave two letters all but tied in some frames, which 8 bits would tip.
    export(cli, transformers.Wav2Vec2ForCTC(config), *parts, options=["--wide-weights"])
    sound = read_recording(SPEECH, 16000)
    wanted = transformers.pipeline("automatic-speech-recognition", "model")(sound)
    assert wanted["text"] and matloom.pipeline("model.loom")(sound) == wanted
    assert cli("run", "model.loom", SPEECH, "--json").json["answers"] == [[wanted]]


@pytest.mark.slow
def test_speech_by_whisper(whisper, cli):  # noqa: F811
    """That model's folder has no tokenizer, so a copy gets one, and the bundle its description."""
    folder, bundle = whisper
    shutil.copytree(folder, "model")
    marks = [
        "endoftext",
        "startoftranscript",
        "en",
        "fr",
        "translate",
        "transcribe",
        "notimestamps",
    ]
    words = [*"abcdefghijklmnopqrst", *(f"<|{mark}|>" for mark in marks)]
    tokenizer = transformers.WhisperTokenizer({word: n for n, word in enumerate(words)}, [])
    tokenizer.add_special_tokens({"extra_special_tokens": words[21:]})
    tokenizer.save_pretrained("model")
    described = load_model("hf:model").description.to_metadata()
    kept = {key: described[key] for key in ("tokenizer", "tokenizer_settings", "pretrained")}
    replace(bundle, metadata=bundle.metadata | kept).save("model.loom")

    ours = matloom.pipeline("model.loom")
    theirs = transformers.pipeline("automatic-speech-recognition", "model")
    for file, is_timed in [("sounds/0.wav", False), ("sounds/1.wav", True), ("long.wav", True)]:
        sound = read_recording(folder / file, 16000)
        settings = {"num_beams": 1, "max_new_tokens": 8, "language": "fr"}
        options = {"return_timestamps": is_timed, "generate_kwargs": settings}
        found, wanted = (pipe(sound, **copy.deepcopy(options)) for pipe in (ours, theirs))
        assert found == wanted
    [[answer]] = cli("run", "model.loom", folder / "sounds/0.wav", "--json").json["answers"]
    assert answer["text"] == "".join(matloom.generate(ours.model.net, folder / "sounds/0.wav"))
