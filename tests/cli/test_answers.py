"""From pictures, texts and tables to labels, on the command line."""

import csv
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import soundfile
import torch
import transformers
from PIL import Image

import matloom
from matloom.data.description import Description
from matloom.host.spreadsheet import as_text
from tests.export.onnx import onnx_files
from tests.export.sources import folders

LABELS = ["cat", "=1+1", "007", 'Größe, "big"']


@pytest.fixture
def photos(tmp_path, monkeypatch):
    """Work in a folder that has photos/."""
    monkeypatch.chdir(tmp_path)
    Path("photos").mkdir()
    random = np.random.default_rng(0)
    for name in ("@b.png", "a.png", "c.jpg", "d.png"):
        blotches = random.integers(256, size=(2, 3, 3), dtype=np.uint8)
        Image.fromarray(blotches).resize((50, 40)).save(f"photos/{name}")
    return sorted(Path("photos").iterdir())


def rows(path):
    with open(path, encoding="utf-8-sig", newline="") as file:
        return list(csv.reader(file))


def test_a_pretrained_classifier_names_a_photo_without_torch(cli, photos):
    torch.manual_seed(0)
    sizes = {"embedding_size": 8, "hidden_sizes": [8], "depths": [1], "layer_type": "basic"}
    config = transformers.ResNetConfig(**sizes, id2label=dict(enumerate(LABELS)))
    model = transformers.ResNetForImageClassification(config).eval()
    processor = transformers.ConvNextImageProcessorPil(size={"shortest_edge": 16})
    model.save_pretrained("model"), processor.save_pretrained("model")
    assert cli("export", "hf:model", "--calibrate", "photos", "-o", "m.loom").status == 0

    found = cli("run", "m.loom", "photos", "--top", 2, "--json").json
    with torch.no_grad():
        logits = model(**processor(list(map(Image.open, photos)), return_tensors="pt")).logits
    scores, places = logits.softmax(-1).topk(2)
    assert found["names"] == [path.name for path in photos]
    labels = [[each["label"] for each in best] for best in found["top"]]
    assert labels == np.array(LABELS)[places].tolist()
    np.testing.assert_allclose(
        [[x["score"] for x in top] for top in found["top"]], scores, atol=0.01
    )
    assert cli("verify", "hf:model", "m.loom", "photos").status == 0

    blocked = "import sys; sys.modules.update(torch=None, transformers=None)\n"
    command = blocked + "from matloom.cli import main; sys.exit(main())"
    words = [sys.executable, "-c", command, "run", "m.loom", photos[1], "--top", "1"]
    done = subprocess.run(words, capture_output=True, text=True, timeout=120, check=True)
    assert f"a.png\n{found['top'][1][0]['score']:10.4f}  {labels[1][0]}" in done.stdout


def test_another_model_is_told_its_pictures_and_labels(cli, photos):
    torch.manual_seed(0)
    onnx_files.from_torch("m.onnx", onnx_files.cnn(), torch.zeros(1, 3, 8, 12))
    Path("labels.txt").write_text("\r\n".join(LABELS) + "\r\n\r\n", encoding="utf-8-sig")
    words = ["export", "m.onnx", "--calibrate", "photos", "-o", "m.loom", "--labels", "labels.txt"]
    assert "--picture-size" in cli(*words).err
    assert "no picture of 12 by 8" in cli(*words, "--picture-size", "12x8").err
    assert "--mean 0 --std 1" in cli(*words, "--picture-size", "8x12").err
    on_255 = cli(*words, "--picture-size", "8x12", "--mean", 123, 116, 103, "--std", 51).err
    assert "give --mean 0.48235 0.4549 0.40392 --std 0.2." in on_255
    words += ["--picture-size", "8x12", "--mean", 0.5, "--std", 0.2, 0.3, 0.4]
    assert cli(*words).status == 0

    assert "1  a.png" in cli("run", "m.loom", "photos", "-o", "out.npy").out
    assert cli("run", "m.loom", "photos", "-o", "out.csv").status == 0
    header, *samples = rows("out.csv")
    assert header == ["name", "label", "cat", "'=1+1", "'007", LABELS[3]]
    assert [row[0] for row in samples] == ["'@b.png", "a.png", "c.jpg", "d.png"]
    values = np.float32([row[2:] for row in samples])
    np.testing.assert_array_equal(values, np.load("out.npy"))
    assert [row[1] for row in samples] == [header[2 + n] for n in values.argmax(1)]

    Path("labels.txt").write_text("\n".join(["label", *LABELS]))
    assert "are 5 labels, and the model gives (4,)" in cli(*words).err


def test_texts_are_named_by_themselves(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    labels = {"id2label": {0: "no", 1: "yes"}, "problem_type": "multi_label_classification"}
    model = folders.save("model", "BertForSequenceClassification", **labels)
    Path("texts.txt").write_text("a b c\n\nd e\x1b\n")
    assert cli("export", "hf:model", "--calibrate", "texts.txt", "-o", "m.loom").status == 0
    shown = cli("run", "m.loom", "texts.txt", "--top", 5, "-o", "top.csv").out
    assert "\nd e\n" in shown
    header, first, _ = rows("top.csv")
    assert header == ["name", "label 1", "score 1", "label 2", "score 2"]
    scores = model(torch.tensor([[2, 5, 6, 7, 3]])).logits[0].sigmoid()
    assert first[:2] == ["a b c", ["no", "yes"][scores.argmax()]]
    assert float(first[2]) == pytest.approx(scores.max().item(), abs=0.02)


def test_classes_without_labels_go_by_their_numbers(cli, project):
    top = cli("run", "model.loom", "x.npy", "--top", 1, "-o", "y.npy", "--json").json["top"]
    y = np.load("y.npy")
    assert top == [[{"label": str(row.argmax()), "score": row.max()}] for row in y]
    assert "--top N" in cli("run", "model.loom", "x.npy").err


class OneOutput(torch.nn.Module):
    """Gives the logit 4x, and then `ending` of it."""

    def __init__(self, ending):
        super().__init__()
        self.layer, self.ending = torch.nn.Linear(1, 1), ending
        self.layer.load_state_dict({"weight": torch.tensor([[4.0]]), "bias": torch.zeros(1)})

    def forward(self, x):
        return self.ending(self.layer(x))


@pytest.fixture
def one_output(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.save("x.npy", [[1.0], [-0.5], [0.05]])

    def export(ending, labels=()):
        bundle = matloom.export_model(OneOutput(ending), torch.linspace(-1, 1, 64)[:, None])
        replace(bundle, metadata=Description(labels=labels).to_metadata()).save("m.loom")

    return export


def best(outcome):
    return [
        (top[0]["label"], pytest.approx(top[0]["score"], abs=0.01)) for top in outcome.json["top"]
    ]


ENDINGS = {
    "sigmoid": torch.sigmoid,
    "squeezed": lambda y: y.sigmoid().squeeze(-1),
    "logit": lambda y: y,
    "softmax": lambda y: torch.cat([-y / 2, y / 2], -1).softmax(-1)[:, 1],
}


@pytest.mark.parametrize("ending", ENDINGS.values(), ids=ENDINGS)
def test_one_output_stands_for_two_classes(cli, one_output, ending):
    one_output(ending)
    found = best(cli("run", "m.loom", "x.npy", "--top", 1, "--json"))
    assert found == [("1", 0.982), ("0", 0.881), ("1", 0.55)]


def test_one_output_may_have_two_labels(cli, one_output):
    one_output(torch.sigmoid, labels=("ham", "spam"))
    assert cli("run", "m.loom", "x.npy", "-o", "y.csv").status == 0
    header, *samples = rows("y.csv")
    assert header == ["name", "label", "spam"]
    assert [row[1] for row in samples] == ["spam", "ham", "spam"]


def test_one_output_of_an_unknown_kind_is_not_guessed(cli, one_output):
    one_output(lambda y: torch.cat([y, y], -1).sigmoid().mean(-1))
    words = ["run", "m.loom", "x.npy", "--top", 1, "--json"]
    assert "--score probability" in cli(*words).err
    assert best(cli(*words, "--score", "probability"))[1] == ("0", 0.881)


def test_a_pretrained_classifier_with_one_label_gives_its_pipelines_score(
    cli, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    folders.save("model", "BertForSequenceClassification", num_labels=1)
    Path("texts.txt").write_text("a b c\nd e\n")
    assert cli("export", "hf:model", "--calibrate", "texts.txt", "-o", "m.loom").status == 0
    wanted = transformers.pipeline("text-classification", "model")(["a b c", "d e"])
    found = best(cli("run", "m.loom", "texts.txt", "--top", 1, "--json"))
    assert found == [(each["label"], each["score"]) for each in wanted]


class Listener(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.frames, self.norm = torch.nn.Conv1d(1, 4, 10, 5), torch.nn.GroupNorm(4, 4)

    def forward(self, input_values):
        frames = self.norm(self.frames(input_values[:, None])).relu()
        return {"classes": frames.mean(-1), "frames": frames}


def test_a_clip_is_never_padded(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)
    model, clips = Listener(), [torch.randn(1, length) / 4 for length in (400, 200, 800)]
    Path("clips").mkdir()
    for name, clip in zip("abc", clips, strict=True):
        soundfile.write(f"clips/{name}.wav", clip[0], 16_000, "FLOAT")
    settings = transformers.Wav2Vec2FeatureExtractor(do_normalize=False).to_dict()
    for name, exported in {"free": model, "fixed": torch.export.export(model, (clips[0],))}.items():
        bundle = matloom.export_model(exported, clips[:1])
        replace(bundle, metadata=Description(sound=settings).to_metadata()).save(f"{name}.loom")

    assert cli("run", "free.loom", "clips", "-o", "y.npy").status == 0
    alone = torch.cat([model(clip)["classes"] for clip in clips]).detach()
    np.testing.assert_allclose(np.load("y.npy"), alone, atol=0.005)
    assert "another shape for b.wav" in cli("run", "free.loom", "clips", "-o", "y.npz").err
    assert "cannot take the length of b.wav" in cli("run", "fixed.loom", "clips", "--top", 1).err


@pytest.mark.slow
def test_each_clip_gets_the_answer_that_it_has_alone(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    sizes |= {"intermediate_size": 8, "classifier_proj_size": 8, "initializer_range": 0.3}
    sizes |= {"conv_dim": [8, 8], "conv_kernel": [10, 3], "conv_stride": [5, 2]}
    sizes |= {"num_conv_pos_embeddings": 4, "num_conv_pos_embedding_groups": 2}
    model = transformers.Wav2Vec2ForSequenceClassification(transformers.Wav2Vec2Config(**sizes))
    extractor = transformers.Wav2Vec2FeatureExtractor()
    model.eval().save_pretrained("model"), extractor.save_pretrained("model")
    Path("clips").mkdir()
    wanted = []
    for name, length in {"a.wav": 400, "b.wav": 800, "c.wav": 1600}.items():
        clip = np.sin(np.arange(length) * length / 999, dtype=np.float32) / 2
        soundfile.write(f"clips/{name}", clip, 16_000, "FLOAT")
        wanted.append(model(**extractor(clip, sampling_rate=16_000, return_tensors="pt")).logits)
    exported = cli("export", "hf:model", "--calibrate", "clips", "-o", "m.loom")
    assert exported.status == 0, exported.err
    outcome = cli("run", "m.loom", "clips", "-o", "y.npy", "--json")
    assert outcome.status == 0, outcome.err
    assert outcome.json["names"] == ["a.wav", "b.wav", "c.wav"]
    wanted = torch.cat(wanted).detach().numpy()
    np.testing.assert_allclose(np.load("y.npy"), wanted, atol=0.03 * abs(wanted).max())


def test_what_a_spreadsheet_would_run_or_change_stays_text():
    for cell in ("=A1", " +1", "-x", "@x", "\t1", "007", "1e5", "3/4", "1.50", "TRUE", "MARCH1"):
        assert as_text(cell) == f"'{cell}"
    for cell in ("7", "tabby, tabby cat", "001.jpg", "a=b", "may"):
        assert as_text(cell) == cell
