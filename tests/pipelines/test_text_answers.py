"""From the name of a tiny text model, with no calibration, to the answers of transformers."""

import copy
import csv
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

import matloom
from matloom import MatloomError
from matloom.data.description import Description
from matloom.export.sources import builtin, calibration
from matloom.tasks.bundles import bundle_of
from tests.export.sources import folders

TEXTS = ["a b c d e", "q r , s", "z y x w v u t"]
TAGS = dict(enumerate(["O", "B-PER", "I-PER", "B-LOC"]))


@pytest.fixture(scope="module")
def tagger(tmp_path_factory):
    """The name of a model for entities, which has been exported into the cache."""
    folder = tmp_path_factory.mktemp("tagger")
    folders.save(folder / "model", "BertForTokenClassification", id2label=TAGS)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("MATLOOM_CACHE", str(folder / "cache"))
        notes = []
        bundle_of(f"hf:{folder}/model", note=notes.append).save(folder / "model.loom")
        assert len(notes) == 1
        yield f"hf:{folder}/model"


def folder_of(name):
    return name.removeprefix("hf:")


def assert_alike(found, wanted):
    """Scores may differ by rounding, and nothing else may."""
    if isinstance(wanted, list | dict):
        assert len(found) == len(wanted)
        for key in wanted if isinstance(wanted, dict) else range(len(wanted)):
            assert_alike(found[key], wanted[key])
    else:
        is_score = isinstance(wanted, float | np.floating)
        assert found == (pytest.approx(wanted, abs=0.02) if is_score else wanted)


def test_a_bundle_alone_gives_the_pipeline_of_transformers(tagger):
    theirs = transformers.pipeline("ner", folder_of(tagger), aggregation_strategy="simple")
    pipe = matloom.pipeline(f"{folder_of(tagger)}.loom", aggregation_strategy="simple")
    assert type(pipe) is type(theirs) and not list(pipe.model.parameters())
    wanted = theirs(TEXTS)
    assert any(wanted)
    assert_alike(pipe(TEXTS, batch_size=2), wanted)
    assert pipe.model.stats.macs > 0
    assert folder_of(tagger) not in json.dumps(pipe.model.net.bundle.metadata)
    with pytest.raises(MatloomError, match="Choose token-classification"):
        matloom.pipeline(tagger, "fill-mask")
    with pytest.raises(MatloomError, match="lacks the settings"):
        matloom.pipeline(replace(pipe.model.net.bundle, metadata={}))


def test_a_tab_in_a_text_for_entities_is_a_space(tagger, cli):
    tabbed, spaced = (cli("run", tagger, "--text", x, "--json").json for x in ("a b\tc", "a b c"))
    assert tabbed["answers"] == spaced["answers"]


def test_a_net_takes_texts_and_its_outputs_have_attributes(tagger, tmp_path):
    net = matloom.connect("emu").load(bundle_of(tagger))
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder_of(tagger))
    outputs = net(**tokenizer(TEXTS, padding=True, return_tensors="pt"))
    assert outputs.logits is outputs["logits"] is outputs[0] and not hasattr(outputs, "loss")
    np.testing.assert_array_equal(net(TEXTS).logits, outputs.logits)
    assert net("").logits.shape == (1, 2, len(TAGS))
    torch.save(outputs, tmp_path / "outputs.pt")
    assert torch.load(tmp_path / "outputs.pt").keys() == copy.copy(outputs).keys() == {"logits"}
    with pytest.raises(MatloomError, match="Sample 1 is 7"):
        net(["a", 7])
    with pytest.raises(MatloomError, match="sample 0 has 42 tokens"):
        net(["a " * 40])


def test_run_names_the_entities(tagger, cli, tmp_path, monkeypatch):
    theirs = transformers.pipeline("ner", folder_of(tagger), aggregation_strategy="first")
    wanted = [
        [each | {"word": text[each["start"] : each["end"]]} for each in theirs(text)]
        for text in TEXTS
    ]
    outcome = cli("run", tagger, "--text", TEXTS[0], "--text", TEXTS[1], "--json")
    assert "Exporting" not in outcome.err
    assert_alike(outcome.json["answers"], wanted[:2])
    [best] = cli("run", tagger, "--text", TEXTS[0], "--top", 1, "--json").json["answers"]
    assert best == [max(outcome.json["answers"][0], key=lambda each: each["score"])]

    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO("\r\n".join(TEXTS).encode())))
    shown = cli("run", tagger, "-", "-o", tmp_path / "found.csv").out
    rows = list(csv.DictReader((tmp_path / "found.csv").open(encoding="utf-8-sig")))
    entities = [(each["entity_group"], each["word"]) for found in wanted for each in found]
    assert [(row["entity_group"], row["word"]) for row in rows if row["word"]] == entities
    assert all(f"  {group}  {word}\n" in shown for group, word in entities)


def test_run_reads_a_long_text_to_its_end(tagger, cli):
    text = " ".join("abcdefghijklmnopqrstuvwxyz" * 2)
    [found] = cli("run", tagger, "--text", text, "--json").json["answers"]
    assert found[-1]["end"] > len(text) - 20


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ([], "Give one of an INPUT"),
        (["I loved it"], "write --text before it"),
        (["--text", " "], "is blank"),
        (["--text", "a", "-o", "a.png"], "Give one picture"),
        (["--text", "a", "--classes", "x", "y"], "trained on entailment"),
    ],
)
def test_run_refuses(tagger, cli, words, message):
    outcome = cli("run", tagger, *words)
    assert outcome.status == 2 and message in outcome.err


def test_a_model_is_exported_again_only_once_it_has_changed(tagger, tmp_path, monkeypatch):
    bundle, exports = bundle_of(tagger), []
    monkeypatch.setattr(
        "matloom.tasks.export.export_model", lambda name, **_: exports.append(name) or bundle
    )
    name = f"hf:{shutil.copytree(folder_of(tagger), tmp_path / 'model')}"
    for _ in range(2):
        bundle_of(name)
    assert len(exports) == 1
    folders.edit(tmp_path / "model" / "config.json", layer_norm_eps=0.5)
    bundle_of(name)
    bundle_of(name, weight_bits=4)
    assert len(exports) == 3
    (tmp_path / "model" / "adapter_config.json").write_text("{}")
    for _ in range(2):
        bundle_of(name)
    assert len(exports) == 5
    with pytest.raises(MatloomError, match=f"write {name}"):
        bundle_of(folder_of(name))


def test_a_kept_file_cannot_name_a_path(tagger):
    metadata = dict(bundle_of(tagger).metadata)
    metadata["pretrained"] = metadata["pretrained"].replace("tokenizer_config", "../tokenizer")
    with pytest.raises(MatloomError, match="'pretrained' is damaged"):
        Description.from_metadata(metadata)


@pytest.mark.slow
def test_export_refuses_a_bundle_that_fails_on_the_samples_held_back(tmp_path, monkeypatch):
    def louder(description, which):
        dataset = builtin.builtin_samples(description, which)
        gain = 1000 if which == builtin.HELD_BACK else 1
        return replace(dataset, parts=[part * gain for part in dataset.parts])

    torch.manual_seed(0)
    model, pixels = torch.nn.Conv2d(3, 4, 3), {"picture_size": 8, "mean": 0.5, "std": 0.5}
    assert json.loads(matloom.export_model(model, **pixels).metadata["accuracy"])["held_back"]
    monkeypatch.setattr(calibration, "builtin_samples", louder)
    with pytest.raises(MatloomError, match=r"samples that were held back.*pass --calibrate"):
        matloom.export_model(model, **pixels)


def exported(folder, kind, **settings):
    model = folders.save(folder / "model", kind, **settings)
    matloom.export_model(f"hf:{folder}/model").save(folder / "model.loom")
    return model, str(folder / "model"), str(folder / "model.loom")


def test_a_question_gets_the_best_span(tmp_path, cli):
    model, folder, bundle = exported(tmp_path, "BertForQuestionAnswering")
    question, context = "q r", "a b c d e f g h i j"
    inputs = transformers.AutoTokenizer.from_pretrained(folder)(question, context)
    outputs = model(**{name: torch.tensor([ids]) for name, ids in inputs.items()})
    starts, ends = (x[0, 4:-1].tolist() for x in (outputs.start_logits, outputs.end_logits))
    _, first, last = max((starts[a] + ends[b], a, b) for b in range(10) for a in range(b + 1))
    pipe = matloom.pipeline(bundle)
    found = pipe(question=question, context=context)
    assert (found["start"], found["end"]) == (2 * first, 2 * last + 1)
    assert pipe([{"question": question, "context": context}], top_k=2)[0][0] == found
    assert f"  {found['answer']}\n" in cli("run", bundle, "--text", question, "--text", context).out
    tabbed = cli("run", bundle, "--text", f"{question}\t{context}", "--json")
    assert tabbed.json["answers"] == [[found]]
    assert "--text twice" in cli("run", bundle, "--text", question).err
    # Windows cover a context that is longer than the model reads.
    spans = pipe(question, long := " ".join([context] * 4), top_k=1000)
    assert max(span["end"] for span in spans) == len(long)


@pytest.mark.slow
def test_masks(tmp_path, cli):
    _, folder, bundle = exported(tmp_path, "BertForMaskedLM")
    theirs, text = transformers.pipeline("fill-mask", folder, top_k=1), "a [MASK] c [MASK]"
    assert_alike(matloom.pipeline(bundle, top_k=1)(text), wanted := theirs(text))
    assert f"  {wanted[1][0]['token_str']}  (mask 2)" in cli("run", bundle, "--text", text).out
    assert "has no [MASK]" in cli("run", bundle, "--text", "a b").err


@pytest.mark.slow
def test_classes_and_zero_shot(tmp_path, cli):
    labels = ["contradiction", "neutral", "entailment"]
    numbers = {label: number for number, label in enumerate(labels)}
    kind = "BertForSequenceClassification"
    _, folder, bundle = exported(tmp_path, kind, id2label=dict(enumerate(labels)), label2id=numbers)
    wanted = transformers.pipeline("text-classification", folder)(TEXTS)
    assert_alike(matloom.pipeline(bundle, "sentiment-analysis")(TEXTS), wanted)
    assert_alike(cli("run", bundle, "--text", TEXTS[0], "--json").json["answers"], [wanted[:1]])

    pair, alone = (cli("run", bundle, "--text", x, "--json").json for x in ("a b\tc", "d"))
    both = cli("run", bundle, "--text", "a b\tc", "--text", "d", "--json").json
    assert both["answers"] == pair["answers"] + alone["answers"]
    task = "zero-shot-classification"
    wanted = transformers.pipeline(task, folder)(TEXTS[0], ["k", "m n"])
    assert_alike(matloom.pipeline(bundle, task)(TEXTS[0], ["k", "m n"]), wanted)
    [found] = cli("run", bundle, "--text", TEXTS[0], "--classes", "k", "m n", "--json").json[
        "answers"
    ]
    assert_alike([each["score"] for each in found], wanted["scores"])


@pytest.mark.slow
def test_a_models_own_length_and_greed_replace_the_pipelines_defaults(tmp_path):
    folders.save(folder := str(tmp_path / "model"), "LlamaForCausalLM")
    transformers.GenerationConfig(do_sample=False, max_length=9).save_pretrained(folder)
    wanted = transformers.pipeline("text-generation", folder)("a b c")
    assert matloom.pipeline(matloom.export_model(f"hf:{folder}"), device="cpu")("a b c") == wanted


@pytest.mark.slow
def test_text_generation(tmp_path, cli, monkeypatch):
    monkeypatch.setenv("MATLOOM_CACHE", str(tmp_path / "cache"))
    folders.save(folder := str(tmp_path / "model"), "LlamaForCausalLM")
    options = {"max_new_tokens": 4, "do_sample": False}
    wanted = transformers.pipeline("text-generation", folder)("a b c", **options)
    pipe = matloom.pipeline(f"hf:{folder}")
    assert pipe("a b c", **options) == wanted
    transformers.set_seed(0)
    copies = pipe("a b c", max_new_tokens=6, num_return_sequences=3, temperature=5.0)
    assert len({each["generated_text"] for each in copies}) == 3
    with pytest.raises(MatloomError, match="cannot apply typical_p"):
        pipe("a b c", max_new_tokens=3, typical_p=0.5)
    outcome = cli("generate", f"hf:{folder}", "a b c", "--tokens", 2, "--json")
    assert outcome.json["tokens"] == 2 and "Exporting" not in outcome.err
    assert "matloom generate" in cli("run", f"hf:{folder}", "--text", "a").err
    outcome = cli("export", f"hf:{folder}", "-o", Path(folder + ".loom"))
    assert "one token, at the start of a text" in outcome.out
