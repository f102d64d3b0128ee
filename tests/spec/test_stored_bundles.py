"""Bundles that an earlier release wrote: they give the same bits, and survive no damage unnoticed.

version1/ holds small models with random weights: an MLP, a GPT-2, a Llama with a mask and a
tokenizer, an encoder with masked pooling, a convolution, and a layer that falls back to the host.
version2/ holds a model with a steep table, a hook, and branches on a size and on `x is y`;
one with 4-bit weights and a tied head; and one with state and a depthwise layer.
version3/ holds a picture model whose channels have their own offsets and scales, a decoder whose
heads share keys, and a convolution after an operator on the host.
Each has inputs, the `exact` output, and the output that `pytorch` gave. Never regenerate them: a
new format version gets a folder of its own.
"""

import random
from collections import Counter
from pathlib import Path

import numpy as np
import pytest

import matloom
from matloom import MatloomError
from matloom.data.description import Description
from matloom.spec.model.bundle import VERSION
from matloom.spec.model.catalog import Role, with_role
from matloom.spec.model.evaluate import evaluate
from matloom.spec.model.expansion import expanded
from matloom.spec.model.large import LARGE
from tests.spec.mutations import damage_bytes, damage_graph, unpack

HERE = Path(__file__).parent
STORED = sorted(HERE.glob("version*/*.loom"))
DAMAGED = [path for path in STORED if path.stem in ("mlp", "transformer")]


def each(paths):
    return pytest.mark.parametrize("path", paths, ids=lambda p: f"{p.parent.name}-{p.stem}")


def arrays(path, kind):
    with np.load(path.with_name(f"{path.stem}-{kind}.npz")) as file:
        return dict(file)


def run(bundle, inputs):
    with matloom.connect("emu") as device:
        return device.load(bundle)(**inputs)


def test_every_version_has_its_files():
    assert {path.parent.name for path in STORED} == {f"version{n + 1}" for n in range(VERSION)}


@each(STORED)
def test_a_stored_bundle_gives_the_same_bits(path):
    bundle, inputs, outputs = matloom.load(path), arrays(path, "inputs"), arrays(path, "outputs")
    for result in (run(bundle, inputs), evaluate(bundle.graph, inputs)[0]):
        y = result["logits"] if path.stem == "transformer" else result
        np.testing.assert_array_equal(y, outputs["exact"], strict=True)
    decibels = 17 if path.stem == "packed" else 35
    assert np.linalg.norm(y - outputs["pytorch"]) < np.linalg.norm(y) / 10 ** (decibels / 20)


def test_the_stored_bundles_use_every_operator_of_the_core():
    used = {node.op for path in STORED for node in expanded(matloom.load(path).graph).nodes}
    assert used >= set(with_role(Role.ARITHMETIC, Role.VIEW, Role.MOVE))


@pytest.mark.parametrize("version", ["version1", "version3"])
def test_an_old_file_gets_the_large_operators_that_a_new_one_stores(version):
    graphs = (matloom.load(path).graph for path in STORED if path.parent.name == version)
    assert {node.op for graph in graphs for node in graph.nodes} >= set(LARGE)


def test_a_stored_bundle_still_guards_its_calls():
    path = HERE / "version2" / "guarded.loom"
    x, y = arrays(path, "inputs").values()
    with matloom.connect("emu") as device:
        net = device.load(matloom.load(path))
        with pytest.raises(matloom.RangeError, match="too steep"):
            net(x=np.where(y > 1, 0, x), y=y)
        with pytest.raises(matloom.RangeError, match="'x' varies too little"):
            net(x=x / 1000, y=y)
        with pytest.raises(MatloomError, match="% 2"):
            net(x=x[:, :4], y=y[:, :4])
        with pytest.raises(MatloomError, match="position"):
            net(x, y)
        with pytest.raises(MatloomError, match="x and y"):
            net(x=x, y=x)


def test_a_stored_tokenizer_still_reads_text():
    tokenizer = Description.from_metadata(
        matloom.load(HERE / "version1" / "llama.loom").metadata
    ).tokenizer
    assert (tokenizer.ids("w3 w17"), tokenizer.max_length) == ([3, 17], 16)


@each(DAMAGED)
def test_damaged_bytes_are_refused_or_harmless(tmp_path, path):
    whole, mutant = path.read_bytes(), tmp_path / "mutant.loom"
    matloom.load(path).save(tmp_path / "whole.loom")
    for seed in range(5000):
        mutant.write_bytes(damage_bytes(whole, random.Random(seed)))
        try:
            bundle = matloom.load(mutant)
        except MatloomError as error:
            assert "mutant.loom" in str(error), seed
        else:
            bundle.save(mutant)
            assert mutant.read_bytes() == (tmp_path / "whole.loom").read_bytes(), seed


@each([*DAMAGED, HERE / "version3" / "decoder.loom"])
@pytest.mark.parametrize("count", [150, pytest.param(5000, marks=pytest.mark.slow)])
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_a_damaged_graph_is_refused_or_runs_as_it_is_written(tmp_path, path, count):
    parts, inputs, mutant = unpack(path), arrays(path, "inputs"), tmp_path / "mutant.loom"
    outcomes, version = Counter(), path.parent.name.removeprefix("version")
    for seed in range(count):
        mutant.write_bytes(damage_graph(*parts, random.Random(seed), version))
        try:
            bundle = matloom.load(mutant)
            found = run(bundle, inputs)
        except MatloomError:
            outcomes["refused"] += 1
        else:
            np.testing.assert_equal(found, evaluate(bundle.graph, inputs)[0], err_msg=f"{seed=}")
            outcomes["ran"] += 1
    assert min(outcomes["refused"], outcomes["ran"]) > count // 20
