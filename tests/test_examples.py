"""The programs in examples/, run as a user runs them."""

import re

import pytest
import torch
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer import modules
from transformers import AutoModel, AutoTokenizer, BertConfig, BertModel, BertTokenizer

import matloom
from examples import semantic_search, small_gpt
from matloom import demo

MINILM = "sentence-transformers/all-MiniLM-L6-v2"


@pytest.mark.parametrize(
    ("target", "steps"), [("emu", 250), pytest.param("verilator", 2000, marks=pytest.mark.slow)]
)
def test_small_gpt_agrees_with_pytorch_and_writes(target, steps, capsys):
    small_gpt.main(["--on", target, "--steps", str(steps), "--length", "24"])
    agreement, text = capsys.readouterr().out.splitlines()
    assert float(re.search(r"([\d.]+)%$", agreement)[1]) >= 97
    assert re.fullmatch(r"the value of [a-z., ]{24}", text)


def test_small_gpt_finds_a_wrong_target_before_it_trains(monkeypatch):
    monkeypatch.setattr(small_gpt, "train", None)
    with pytest.raises(matloom.MatloomError, match="Did you mean verilator"):
        small_gpt.main(["--on", "verilater"])


def test_small_gpt_is_judged_on_text_that_it_has_not_seen():
    training, held_out = (
        "".join(small_gpt.ALPHABET[i] for i in ids.tolist()) for ids in small_gpt.corpus()
    )
    passages = [held_out[start : start + 100] for start in range(0, len(held_out) - 100, 100)]
    assert len(passages) > 100
    assert sum(passage in training for passage in passages) < 0.1 * len(passages)


def answers(capsys):
    """Return the (score, document) that the search printed for each question."""
    lines = capsys.readouterr().out.splitlines()
    assert lines[::2] == semantic_search.QUESTIONS
    return [(float(score), text) for score, text in (x.split(None, 1) for x in lines[1::2])]


def test_semantic_search_with_a_small_encoder_on_the_rtl(tmp_path, capsys):
    documents, questions = semantic_search.DOCUMENTS, semantic_search.QUESTIONS
    text = " ".join(documents + questions + semantic_search.CALIBRATION).lower()
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *sorted(set(re.findall(r"\w+", text)))]
    tokenizer = BertTokenizer(vocab={word: index for index, word in enumerate(words)})
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2}
    encoder = BertModel(BertConfig(vocab_size=len(words), num_hidden_layers=1, **sizes)).eval()
    tokenizer.save_pretrained(tmp_path)
    encoder.save_pretrained(tmp_path)
    steps = [modules.Transformer(str(tmp_path)), modules.Pooling(32, "max")]
    library = SentenceTransformer(modules=steps, device="cpu")
    library.save(str(tmp_path / "model"), create_model_card=False)

    semantic_search.main(["--model", str(tmp_path / "model"), "--on", "verilator"])

    similarities = library.similarity(library.encode(questions), library.encode(documents))
    scores, best = similarities.max(dim=1)
    expected = zip(scores.tolist(), best, strict=True)
    assert answers(capsys) == [(pytest.approx(s, abs=0.01), documents[i]) for s, i in expected]


@pytest.mark.slow
def test_semantic_search_with_minilm(capsys):
    semantic_search.main([])
    assert [text.split()[0] for _, text in answers(capsys)] == ["Knead", "Octopuses", "A"]


@pytest.mark.slow
def test_one_simulator_runs_the_classifier_the_gpt_and_minilm_in_turn():
    images, test_images = demo.digits()
    ids, held_out = small_gpt.corpus()
    tokenizer = AutoTokenizer.from_pretrained(MINILM)
    cases = [
        (demo.train(images), images.images, test_images.images),
        (small_gpt.train(ids, 250), small_gpt.passages(ids, 64), small_gpt.passages(held_out, 4)),
        (
            semantic_search.SentenceEncoder(AutoModel.from_pretrained(MINILM)),
            semantic_search.tokenize(tokenizer, semantic_search.CALIBRATION),
            semantic_search.tokenize(tokenizer, semantic_search.QUESTIONS[:1]),
        ),
    ]
    with matloom.connect("verilator") as device:
        for model, calibration, inputs in [*cases, cases[0]]:
            net = device.load(matloom.export_model(model, calibration))
            comparison = matloom.compare(model, net, inputs)
            assert comparison.exact
            assert comparison.outputs[0].cosine >= 0.998
            assert net.stats.cycles > 0
            assert net.stats.host_ops == []
