"""`export_model` takes all that the command takes, and gives the same bundle, byte for byte."""

import json
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
import transformers
from PIL import Image

import matloom
from matloom import MatloomError
from matloom.data.description import Description
from matloom.data.in_memory import dataset_of
from matloom.export.sources.models import load_model
from tests.cli import models
from tests.export.checks import Function
from tests.export.sources import folders

LETTERS = np.random.default_rng(0).choice(folders.WORDS[5:31], (11, 12))
TEXTS = [" ".join(row[: 2 + n]) for n, row in enumerate(LETTERS)]


@pytest.fixture(autouse=True)
def in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def of_command(cli, *words):
    outcome = cli("export", *words, "-o", "command.loom")
    assert outcome.status == 0, outcome.err
    return Path("command.loom").read_bytes()


def of_python(*args, **options):
    matloom.export_model(*args, **options).save("python.loom")
    return Path("python.loom").read_bytes()


def description():
    return Description.from_metadata(matloom.load("python.loom").metadata)


def test_texts(cli):
    folders.save("model", "LlamaForCausalLM")
    Path("model/chat_template.jinja").write_text("{{ cls_token }} {{ messages[0].content }} :")
    Path("texts.txt").write_text("  \n\n".join(TEXTS))
    wanted = of_command(cli, "hf:model", "--calibrate", "texts.txt", "--no-header")
    with open("texts.txt") as lines:
        assert of_python("hf:model", lines) == wanted
    assert description().tokenizer and description().template


def test_pictures_as_paths_arrays_or_pillows(cli):
    torch.manual_seed(0)
    sizes = {"embedding_size": 4, "hidden_sizes": [4], "depths": [1], "layer_type": "basic"}
    config = transformers.ResNetConfig(**sizes, id2label={0: "cat", 1: "dog", 2: "eel"})
    transformers.ResNetForImageClassification(config).save_pretrained("model")
    transformers.ViTImageProcessorPil(size={"height": 8, "width": 8}).save_pretrained("model")
    arrays = np.random.default_rng(0).integers(256, size=(9, 10, 12, 3), dtype=np.uint8)
    Path("photos").mkdir()
    for number, array in enumerate(arrays):
        Image.fromarray(array).save(f"photos/{number}.png")
    wanted = of_command(cli, "hf:model", "--calibrate", "photos", "--wide-weights")
    assert of_python("hf:model", arrays, wide_weights=True) == wanted
    assert description().labels == ("cat", "dog", "eel")
    files = sorted(Path("photos").iterdir())
    [inputs] = dataset_of(arrays, description()).parts
    for samples in (files, map(str, files), map(Image.open, files), torch.from_numpy(arrays)):
        np.testing.assert_array_equal(dataset_of(samples, description()).parts[0], inputs)


def test_code_with_its_weights_a_table_and_labels(cli):
    torch.manual_seed(0)
    torch.save(models.Classifier().state_dict(), "w.pt")
    rows, names = np.random.default_rng(0).normal(size=(40, 12)), "abcdefghijkl"
    np.savetxt("x.csv", rows, delimiter=",", header=",".join(names), comments="")
    Path("labels.txt").write_text("cat\ndog\neel\n")
    model, flags = "tests.cli.models:Classifier", ("--labels", "labels.txt", "--batch-size", 16)
    wanted = of_command(cli, model, "--weights", "w.pt", "--calibrate", "x.csv", *flags)
    options = {"weights": "w.pt", "batch_size": 16}
    assert of_python(model, "x.csv", labels=["cat", "dog", "eel"], **options) == wanted
    assert description().columns == tuple(names)
    with pytest.raises(MatloomError, match=r"2 labels, and the model gives \(3,\)"):
        matloom.export_model(model, rows, labels=["cat", "dog"], **options)


def test_one_output_takes_the_labels_of_two_classes():
    model, x = torch.nn.Linear(2, 1), torch.randn(32, 2)
    of_python(model, x, labels=["no", "yes"])
    assert description().labels == ("no", "yes")
    with pytest.raises(MatloomError, match="3 labels"):
        matloom.export_model(model, x, labels=["a", "b", "c"])


def test_an_onnx_file_with_what_lies_beside_it(cli):
    folders.save("model", "BertForSequenceClassification", id2label={0: "no", 1: "yes"})
    folders.edit(Path("model/tokenizer_config.json"), do_lower_case=True)
    Path("model/onnx").mkdir()
    save_lookup("model/onnx/model.onnx")
    Path("texts.txt").write_text("\n".join(TEXTS))
    wanted = of_command(cli, "model/onnx/model.onnx", "--calibrate", "texts.txt", "--no-header")
    assert of_python(Path("model/onnx/model.onnx"), TEXTS) == wanted
    assert description().labels == ("no", "yes")
    assert description().tokenizer.ids("A b") == [2, 5, 6, 3]


def save_lookup(path):
    table = np.random.default_rng(0).normal(size=(len(folders.WORDS), 2)).astype(np.float32)
    graph = onnx.helper.make_graph(
        [onnx.helper.make_node("Gather", ["table", "input_ids"], ["logits"])],
        "lookup",
        [onnx.helper.make_tensor_value_info("input_ids", onnx.TensorProto.INT64, ["n", "length"])],
        [onnx.helper.make_tensor_value_info("logits", onnx.TensorProto.FLOAT, ["n", "length", 2])],
        [onnx.numpy_helper.from_array(table, "table")],
    )
    onnx.save(onnx.helper.make_model(graph, opset_imports=[onnx.helper.make_opsetid("", 17)]), path)


@pytest.mark.parametrize(
    ("calibration", "cause"),
    [
        ("Some words.", "no file 'Some words.'.*list of texts"),
        (["a b", 7], r"calibration\[1\] is 7"),
        (["", " "], "only blank"),
    ],
)
def test_texts_that_cannot_serve_are_named(calibration, cause):
    folders.save("model", "BertModel")
    with pytest.raises(MatloomError, match=cause):
        matloom.export_model("hf:model", calibration)


def test_a_string_among_the_arguments_is_no_text():
    model = Function(lambda mode, x: x.tanh() if mode == "soft" else x)
    assert matloom.export_model(model, ("soft", torch.randn(8, 4))).graph.fixed == {
        "inputs_0": "soft"
    }


def test_a_module_alone_takes_no_texts():
    with pytest.raises(MatloomError, match=r"no tokenizer.*hf:NAME"):
        matloom.export_model(torch.nn.Linear(2, 2), TEXTS)


def test_a_tokenizer_that_a_bundle_cannot_hold_is_named(cli):
    folders.save("model", "LlamaForCausalLM")
    Path("model/tokenizer.json").unlink()
    Path("model/tokenizer_config.json").write_text(json.dumps({"tokenizer_class": "ByT5Tokenizer"}))
    Path("texts.txt").write_text("\n".join(TEXTS))
    cause = "ByT5Tokenizer, is written in Python"
    assert cause in cli("export", "hf:model", "--calibrate", "texts.txt", "-o", "m.loom").err
    with pytest.raises(MatloomError, match=cause):
        matloom.export_model("hf:model", TEXTS)
    of_python("hf:model", torch.randint(30, (4, 6)))
    assert cause in cli("generate", "python.loom", "a b").err
    assert cause in cli("run", "python.loom", "texts.txt", "-o", "y.npy").err


def test_a_processor_that_a_bundle_cannot_hold_is_named():
    config = transformers.ResNetConfig(embedding_size=4, hidden_sizes=[4], depths=[1])
    transformers.ResNetModel(config).save_pretrained("model")
    transformers.DonutImageProcessorPil(size={"height": 64, "width": 48}).save_pretrained("model")
    assert load_model("hf:model").description.pictures is None
    with pytest.raises(MatloomError, match=r"DonutImageProcessor\w*, does more"):
        matloom.export_model("hf:model", [Image.new("RGB", (8, 8))])


@pytest.mark.parametrize(
    ("kind", "does"),
    [("BertForMaskedLM", "fills in the masked words"), ("GPT2Model", "has no head")],
)
def test_a_model_that_does_not_generate_says_what_it_does(cli, kind, does):
    model = folders.save("model", kind)
    given = "hf:model" if kind == "BertForMaskedLM" else model
    of_python(given, torch.randint(30, (4, 6)), wide_weights=True)
    for flags in ((), ("--no-cache",)):
        status, out, err = cli("generate", "python.loom", "a b", *flags)
        assert (status, out) == (2, "") and does in err and "cache" not in err


def test_a_cores_image_is_the_commands(cli):
    bundle, x = matloom.export_model(torch.nn.Linear(6, 4), torch.randn(32, 6)), torch.randn(8, 6)
    bundle.save("m.loom")
    np.save("x.npy", x)
    words = "images", "m.loom", "-o", "command", "--arch", "icebreaker", "--input", "x.npy"
    wanted = cli(*words, "--json").json
    found = matloom.write_core_image(bundle, "python", "icebreaker", inputs={"input": x})
    assert json.loads(json.dumps(found)) == wanted
    assert Path("python/memory.memh").read_text() == Path("command/memory.memh").read_text()
