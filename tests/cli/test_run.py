import io
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import matloom
from matloom.cli import main
from matloom.host import chunks
from matloom.host.results import Results, gathering


def expected(*args, bundle="model.loom", **kwargs):
    return matloom.connect("emu").load(matloom.load(bundle))(*args, **kwargs)


@pytest.mark.parametrize("shape", [(100, 12), (12,), (7, 5, 12), (0, 12)])
def test_results_equal_one_call_however_the_input_is_cut(cli, project, monkeypatch, shape):
    x = np.asfortranarray(np.load("x.npy").ravel()[: np.prod(shape)].reshape(shape))
    np.save("in.npy", x)
    monkeypatch.setattr(chunks, "CHUNK_VALUES", 400)
    outcome = cli("run", "model.loom", "in.npy", "-o", "out.npy", "--json")
    assert (outcome.status, outcome.err) == (0, "")
    assert np.array_equal(np.load("out.npy"), expected(x))
    assert outcome.json["macs"] == x.size // 12 * (12 * 20 + 20 * 3)
    assert outcome.json["cycles"] is None


def test_the_rtl_reports_its_cycles(cli, project):
    figures = cli("run", "model.loom", "x.npy", "--on", "verilator", "-o", "y.npy", "--json").json
    assert np.array_equal(np.load("y.npy"), expected(np.load("x.npy")))
    assert figures["utilization"] == pytest.approx(figures["macs"] / (128 * figures["cycles"]))


def test_several_inputs_and_outputs(cli, project, monkeypatch):
    x, offset = np.random.default_rng(0).normal(size=(2, 5, 9, 4)).astype(np.float32)
    np.savez("in.npz", offset=offset, labels=np.arange(9), x=x)
    model = "tests.cli.models:sequence_first"
    assert cli("export", model, "--calibrate", "in.npz", "-o", "two.loom").status == 0
    wanted = expected(x, offset, bundle="two.loom")
    monkeypatch.setattr(chunks, "CHUNK_VALUES", 200)

    assert cli("run", "two.loom", "in.npz", "-o", "all.npz").status == 0
    with np.load("all.npz") as found:
        assert list(found) == ["steps", "first"]
        assert all(np.array_equal(found[name], wanted[name]) for name in wanted)
    assert "first will be left out" in cli("run", "two.loom", "in.npz", "-o", "one.npy").err
    assert np.array_equal(np.load("one.npy"), wanted["steps"])
    assert cli("run", "two.loom", "in.npz", "-o", "one.npy", "--select", "first").err == ""
    assert np.array_equal(np.load("one.npy"), wanted["first"])
    assert "holds only 1 of them" in cli("run", "two.loom", "x.npy", "-o", "one.npy").err


@pytest.mark.parametrize("axis", [0, 1, 2])
def test_results_are_filled_along_any_axis(tmp_path, axis):
    whole = np.arange(5 * 5 * 5, dtype=np.float32).reshape(5, 5, 5)
    with gathering(tmp_path / "y.npy", 5) as results:
        for start, part in zip((0, 2, 4), np.split(whole, [2, 4], axis), strict=True):
            results.write("y", part, axis, start)
        assert np.array_equal(results.by_sample("y"), np.moveaxis(whole, axis, 0))
        results.save(tmp_path / "y.npy")
    assert np.array_equal(np.load(tmp_path / "y.npy"), whole)


def test_saturation_is_warned_of_once_for_all_chunks(cli, project, monkeypatch):
    monkeypatch.setattr(chunks, "CHUNK_VALUES", 400)
    np.save("loud.npy", 100 * np.load("x.npy"))
    status, _, err = cli("run", "model.loom", "loud.npy", "-o", "y.npy")
    assert status == 0 and "clipped" in err
    assert err.startswith("matloom: warning: ") and err.count("\n") == 1
    verified = cli(
        "verify", "tests.cli.models:Classifier", "model.loom", "loud.npy", "--weights", "weights.pt"
    )
    assert verified.err in ("", err)


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["none.loom", "x.npy", "-o", "y.npy"], "none.loom"),
        (["model.loom", "none.npy", "-o", "y.npy"], "none.npy"),
        (["x.npy", "model.loom", "-o", "y.npy"], "not a bundle"),
        (["model.loom", "wide.npy", "-o", "y.npy"], "(100, 13)"),
        (["model.loom", "nan.npy", "-o", "y.npy"], "NaN"),
        (["model.loom", "x.npy", "-o", "x.npy"], "also an input"),
        (["model.loom", "x.npy", "-o", "."], "is a folder"),
        (["model.loom", "x.npy", "-o", "x.npy/y.npy"], "Cannot write"),
        (["model.loom", "x.npy", "-o", "y.txt"], "*.npy or *.npz"),
        (["model.loom", "x.npy", "-o", "y.npy", "--select", "z"], "no output 'z'"),
        (["model.loom", "x.npy", "-o", "y.npy", "--on", "verilater"], "Did you mean verilator"),
    ],
)
def test_bad_input_leaves_every_file_as_it_was(cli, project, monkeypatch, words, cause):
    np.save("wide.npy", np.zeros((100, 13)))
    np.save("nan.npy", np.concatenate([np.load("x.npy"), np.full((1, 12), np.nan)]))
    Path("y.npy").write_text("the last result")
    before = {path: path.read_bytes() for path in project.iterdir()}
    monkeypatch.setattr(chunks, "CHUNK_VALUES", 400)
    status, out, err = cli("run", *words)
    assert (status, out) == (2, "") and cause in err
    assert {path: path.read_bytes() for path in project.iterdir()} == before


def test_ctrl_c_leaves_the_old_output(cli, project, monkeypatch):
    write = Results.write

    def interrupted(*args):
        write(*args)
        raise KeyboardInterrupt

    Path("y.npy").write_text("the last result")
    before = set(project.iterdir())
    monkeypatch.setattr(Results, "write", interrupted)
    assert cli("run", "model.loom", "x.npy", "-o", "y.npy").status == 130
    assert set(project.iterdir()) == before and Path("y.npy").read_text() == "the last result"


def test_run_and_inspect_need_only_the_base_install(project):
    script = """
import sys
from matloom.cli import main
assert main(["run", "model.loom", "x.npy", "-o", "y.npy"]) == main(["inspect", "model.loom"]) == 0
assert not {"torch", "amaranth"} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", script], check=True)


def test_a_name_that_the_terminal_cannot_show_is_escaped(project, monkeypatch):
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(io.BytesIO(), encoding="ascii"))
    assert main(["run", "model.loom", "x.npy", "-o", "größe.npy"]) == 0
    assert rb"gr\xf6\xdfe.npy" in sys.stdout.buffer.getvalue()
