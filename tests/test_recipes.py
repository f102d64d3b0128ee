"""The manual's recipes run, on real models. With `-s`, each prints its answer."""

import re
import shlex
import shutil
from pathlib import Path

import numpy as np
import pytest
import soundfile
import torch

from matloom.bench.convolutional import keyword_spotter, settled
from tests import with_timm
from tests.export.onnx.onnx_files import from_torch
from tests.test_docs import FENCE, RECIPES, ROOT
from tests.test_pretrained_files import save_photos

SECTIONS = dict(re.findall(r"^## ([^\n]+)\n(.*?)(?=^## |\Z)", RECIPES.read_text(), re.M | re.S))
#: What the last command of each recipe prints.
ANSWERS = {
    "Classify texts": r"slugs ate most of them\.\n +[01]\.\d+  NEGATIVE",
    "Find names": r"PER  Ada Lovelace\n.*LOC  London",
    "Fill in a word": r"  coffee\n",
    "Answer a question": r"\d  London\n",
    "Draw boxes around objects": r"\d  cat  \(\d+, \d+\) to",
    "Embed sentences": r"sentence_embedding \(16, 384\)",
    "Rerank passages": r"logits \(16, 1\)",
    "Classify a picture": r"photo\.jpg\n +0\.\d+  honeycomb",  # as PyTorch names that dahlia
    "Chat": "Paris",
    "Transcribe speech": r"\n +Thank you very much for your help\.$",
    "Spot a keyword": r"\n8\n +[-\d.]+  word \d+",
}
SPEECH = Path(__file__).parent / "speech"
NO_DOWNLOAD = "Spot a keyword"


@pytest.fixture
def files(tmp_path, monkeypatch):
    """Work in a folder with every file that a recipe asks its reader for."""
    monkeypatch.chdir(tmp_path)
    lines = Path(shutil.copy(ROOT / "examples" / "sentences.txt", ".")).read_text().splitlines()
    Path("pairs.tsv").write_text("".join(f"When is the train?\t{line}\n" for line in lines))
    shutil.copy(save_photos(Path("photos"))[1], "photo.jpg")

    shutil.copy(ROOT / "tests" / "photographs" / "cat.jpg", ".")
    soundfile.write("talk.wav", *soundfile.read(SPEECH / "thanks.flac"))

    torch.manual_seed(0)
    features = torch.randn(8, 1, 49, 10)
    from_torch("kws.onnx", settled(keyword_spotter(), features), features[:1])
    np.save("features.npy", features)
    Path("keywords.txt").write_text("".join(f"word {number}\n" for number in range(12)))


def answer_of(cli, line):
    if "detr" in line:
        return with_timm.python("-m", "matloom", *shlex.split(line))
    outcome = cli(*shlex.split(line))
    assert outcome.status == 0, (line, outcome.err)
    return outcome.out


@pytest.mark.parametrize(
    "title", [x if x == NO_DOWNLOAD else pytest.param(x, marks=pytest.mark.slow) for x in SECTIONS]
)
def test_a_recipe_gives_its_answer(title, files, cli, capsys):
    for line in re.findall(r"^\$ matloom (.*)", SECTIONS[title].replace("\\\n", ""), re.MULTILINE):
        printed = answer_of(cli, line)
    assert re.search(ANSWERS[title], printed), printed
    with capsys.disabled():
        print("", printed if title != NO_DOWNLOAD else "", sep="\n", end="")


@pytest.mark.slow
def test_the_readmes_commands_give_their_answers(files, cli):
    lines = re.findall(r"^\$ matloom (run hf:.*)", (ROOT / "README.md").read_text(), re.MULTILINE)
    shutil.copytree(ROOT / "tests" / "photographs", "tests/photographs")
    for line, answer in zip(lines, ["POSITIVE", "cat"], strict=True):
        assert answer in answer_of(cli, line).partition("\n")[2]
    assert Path("answer.jpg").exists()


@pytest.mark.slow
@pytest.mark.parametrize("page", ["README.md", "docs/pipelines.md"])
def test_the_examples_of_pipelines_run(page):
    blocks = [block[3] for block in FENCE.finditer((ROOT / page).read_text()) if block[1] == "py"]
    assert blocks
    exec("\n".join(blocks), {})
