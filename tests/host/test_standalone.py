import json
import re
import subprocess
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch

import matloom
from matloom.host.standalone import build_standalone
from matloom.sim.emulator import Emulator
from matloom.spec.core.arch import PRESETS, vary
from matloom.spec.core.isa import Fault
from matloom.spec.model.bundle import Bundle
from matloom.spec.model.evaluate import evaluate
from matloom.support.errors import CapacityError, MatloomError
from tests.export.checks import Function
from tests.host.graphs import ONE, Builder, random_mlp, random_network
from tests.hw import axi_soc
from tests.hw.axi_soc import ARCH, TWO_PORTS, exported, on_the_emulator, read_output

HERE = Path(__file__).parent
STRICT = ["cc", "-std=c99", "-Wall", "-Wextra", "-pedantic", "-Werror", "-O1", "-I."]
THROUGH_THE_SOC = """
#include <stdint.h>
uint32_t soc_read(uint32_t offset);
void soc_write(uint32_t offset, uint32_t value);
#define MATLOOM_READ(registers, offset) ((void)(registers), soc_read(offset))
#define MATLOOM_WRITE(registers, offset, value) ((void)(registers), soc_write(offset, value))
"""


def shapes(inputs):
    return {name: array.shape for name, array in inputs.items()}


def write_sources(image, folder):
    for name, text in image.c_sources.items():
        (folder / name).write_text(text)


@pytest.mark.parametrize("seed", range(12))
def test_an_image_runs_with_nothing_else(seed):
    arch = PRESETS["icebreaker" if seed < 3 else "ulx3s-25f"]
    bundle, inputs = random_mlp(seed) if seed < 3 else random_network(seed)
    # The second output may be an input that the core never sees.
    bundle = Bundle(replace(bundle.graph, outputs=bundle.graph.outputs[:1]))
    image, emulator = build_standalone(bundle, arch, inputs), Emulator(arch)
    description = json.loads(json.dumps(image.description))
    emulator.write(0, image.memory)
    assert emulator.run(description["program"], 10**6).fault == Fault.NONE
    wanted, _ = evaluate(bundle.graph, inputs)
    for entry, output in zip(description["outputs"], wanted, strict=True):
        np.testing.assert_array_equal(read_output(emulator.memory, entry), output)
    assert image.c_sources == {}


@pytest.mark.parametrize("model", ["mlp", "transformer", "tagger", "signals"])
@pytest.mark.parametrize(
    "arch", [ARCH, pytest.param(TWO_PORTS, marks=pytest.mark.slow)], ids=["64-bits", "256-bits"]
)
def test_the_c_driver_on_the_verilated_core_equals_the_emulator(arch, model, tmp_path):
    bundle, inputs = exported(model)
    # Some values clip.
    inputs = {name: x.copy() for name, x in inputs.items()}
    for x in inputs.values():
        x[-1] *= 50 if x.dtype.kind == "f" else 1
    image = build_standalone(bundle, arch, shapes(inputs))
    write_sources(image, tmp_path)
    (tmp_path / "memory0.bin").write_bytes(image.memory)
    (tmp_path / "soc.h").write_text(THROUGH_THE_SOC)
    for index, array in enumerate(inputs.values()):
        kind, dtype = ("floats", "<f4") if array.dtype.kind == "f" else ("ids", "<i4")
        array.astype(dtype).tofile(tmp_path / f"{kind}{index}.bin")

    sources = ["-include", "soc.h", "matloom.c", HERE / "c_driver_main.c", axi_soc.library(arch)]
    subprocess.run([*STRICT, *sources, "-lm", "-o", "main"], cwd=tmp_path, check=True)
    done = subprocess.run(["./main"], cwd=tmp_path, capture_output=True, timeout=300)
    assert done.returncode == 0, done.stderr
    outputs, saturations = on_the_emulator(bundle, inputs)
    assert done.stdout == b"".join(output.tobytes() for output in outputs)
    assert int(done.stderr) == saturations > 0


def test_the_manifest_has_each_channels_scale_and_offset():
    bundle, inputs = exported("signals")
    image, emulator = build_standalone(bundle, ARCH, inputs), Emulator(ARCH)
    (slot,), (output,) = image.description["inputs"][0]["slots"], image.description["outputs"]
    assert [(len(x["offsets"]), x["repeat"]) for x in (slot, output)] == [(3, 6), (3, 5)]
    emulator.write(0, image.memory)
    emulator.run(image.description["program"], 10**6)
    wanted, _ = evaluate(bundle.graph, inputs)
    np.testing.assert_array_equal(read_output(emulator.memory, output), wanted)


def check_range_flags(tmp_path, bundle, runs):
    """Each run is an input, and the flags that the C driver should then have."""
    [spec] = bundle.graph.inputs
    image = build_standalone(bundle, ARCH, {spec.name: runs[0][0].shape})
    write_sources(image, tmp_path)
    (tmp_path / "memory0.bin").write_bytes(image.memory)
    (tmp_path / "soc.h").write_text(THROUGH_THE_SOC)
    sources = ["-include", "soc.h", "matloom.c", HERE / "c_range_main.c", axi_soc.library()]
    subprocess.run([*STRICT, *sources, "-lm", "-o", "main"], cwd=tmp_path, check=True)

    given = b"".join(inputs.numpy().tobytes() for inputs, _ in runs)
    done = subprocess.run(["./main"], cwd=tmp_path, input=given, capture_output=True, timeout=300)
    assert done.returncode == 0, done.stderr
    assert list(map(int, done.stdout.split())) == [flags for _, flags in runs]


def test_the_c_driver_says_why_a_run_is_out_of_range(tmp_path):
    torch.manual_seed(0)
    model = Function(lambda x: (x.sum(1, keepdim=True) * x, torch.log(x + 1e-6)))
    x = torch.rand(2, 16) * 0.9 + 0.1
    bundle = matloom.export_model(model, torch.rand(64, 16) * 0.9 + 0.1)
    first = torch.tensor([[1.0], [0.0]]).bool()
    clipped, faint_input, saturated, steep, faint_output = 1, 2, 4, 8, 16
    runs = [
        (x, 0),
        (x * 100, clipped | saturated),
        (x * 3, saturated),
        (x * (x > 0.3), steep),
        (torch.where(first, x / 10_000, x), faint_input | steep | faint_output),
        (x, 0),
    ]
    check_range_flags(tmp_path, bundle, runs)


@pytest.mark.parametrize("has_bias", [False, True])
def test_the_c_driver_flags_a_silent_frame_that_a_norm_magnifies(tmp_path, has_bias):
    torch.manual_seed(0)
    frames, x = torch.nn.Conv1d(2, 4, 8, 8, bias=has_bias), 1000 * torch.randn(1, 2, 100)
    model = torch.nn.Sequential(frames, Function(lambda x: x.mT), torch.nn.LayerNorm(4))
    bundle, faint_input = matloom.export_model(model, 1000 * torch.randn(8, 2, 100)), 2

    def with_pause(channels, steps, gain):
        paused = x.clone()
        paused[:, :channels, -steps:] *= gain
        return paused

    runs = [
        (x, 0),
        (with_pause(2, 8, 1e-4), faint_input),
        (with_pause(2, 7, 1e-4), 0),
        (with_pause(1, 20, 1e-4), 0),
        (with_pause(2, 20, 0), faint_input if has_bias else 0),
    ]
    check_range_flags(tmp_path, bundle, runs)


IN_DOUBLES = """
#include <assert.h>
#include <stdio.h>
#include "matloom_model.h"

void soc_reset(void *memory, uint64_t bytes, uint64_t base);
static uint32_t ram[65536], image[65536];

int main(void) {
    size_t bytes = fread(image, 1, sizeof image, fopen("memory0.bin", "rb"));
    struct matloom core = {.model = &matloom_model, .memory = ram, .memory_bytes = sizeof ram};
    double values[4];
    float narrow[4];
    soc_reset(ram, sizeof ram, 0);
    assert(fread(values, sizeof values, 1, stdin) == 1);
    assert(matloom_load(&core, image, bytes) == MATLOOM_OK);
    assert(matloom_write_doubles(&core, 0, values, 4) == MATLOOM_OK);
    assert(matloom_start(&core) == MATLOOM_OK && matloom_wait(&core, 100000) == MATLOOM_OK);
    assert(matloom_read_floats(&core, 0, narrow, 4) == MATLOOM_BAD_TENSOR);
    assert(matloom_read_doubles(&core, 0, values, 4) == MATLOOM_OK);
    return fwrite(values, sizeof values, 1, stdout) != 1;
}
"""


def test_the_c_driver_keeps_the_seconds_of_unix_times(tmp_path):
    model = Function(lambda x: x + 20 * torch.tanh((x - 1.7e9) / 100))
    times = 1.7e9 + torch.linspace(-200, 200, 64, dtype=torch.float64).view(16, 4).T
    bundle, x = matloom.export_model(model, times.reshape(16, 4)), times[:1, ::4].numpy()
    image = build_standalone(bundle, ARCH, {"inputs_0": x.shape})
    write_sources(image, tmp_path)
    (tmp_path / "memory0.bin").write_bytes(image.memory)
    (tmp_path / "soc.h").write_text(THROUGH_THE_SOC)
    (tmp_path / "main.c").write_text(IN_DOUBLES)
    sources = ["-include", "soc.h", "matloom.c", "main.c", axi_soc.library()]
    subprocess.run([*STRICT, *sources, "-lm", "-o", "main"], cwd=tmp_path, check=True)
    done = subprocess.run(
        ["./main"], cwd=tmp_path, input=x.tobytes(), capture_output=True, timeout=300
    )
    assert done.returncode == 0, done.stderr
    np.testing.assert_allclose(np.frombuffer(done.stdout), model(torch.tensor(x))[0], 0, 0.2)


def test_the_manuals_c_example_compiles_with_plain_registers(tmp_path):
    bundle, inputs = exported("mlp")
    write_sources(build_standalone(bundle, ARCH, shapes(inputs)), tmp_path)
    page = (HERE.parents[1] / "docs" / "integration.md").read_text()
    (tmp_path / "example.c").write_text(re.search(r"```c\n(.*?)```", page, re.DOTALL)[1])
    subprocess.run([*STRICT, "-c", "matloom.c", "example.c"], cwd=tmp_path, check=True)


def test_an_input_that_the_host_computes_with_needs_a_value_and_is_fixed():
    b = Builder(0)
    x, keep = b.input(3, 5), b.host_input(np.eye(5, 3, dtype=bool), "bool")
    mask = b.node("quantize", x=b.node("host.permute", x=keep, axes=[1, 0]), scale=ONE)
    bundle, inputs = b.finish(b.softmax(x, mask))
    with pytest.raises(MatloomError, match=r"computes with x1.*--input"):
        build_standalone(bundle, ARCH, shapes(inputs))
    free, fixed = build_standalone(bundle, ARCH, inputs).description["inputs"]
    assert (free["fixed"], len(free["slots"]), fixed["fixed"], fixed["slots"]) == (0, 1, 1, [])


def test_a_model_that_needs_the_host_is_refused():
    b = Builder(0)
    halfway = b.node("dequantize", x=b.linear(b.input(2, 3), 4), scale=ONE)
    bundle, inputs = b.finish(b.linear(b.node("quantize", x=halfway, scale=ONE), 2))
    with pytest.raises(MatloomError, match="needs the Python driver"):
        build_standalone(bundle, ARCH, inputs)


@pytest.mark.parametrize(
    ("inputs", "error", "cause"),
    [
        ({}, MatloomError, "input is missing"),
        ({"input": (2, 12)}, MatloomError, r"has shape \(2, 12\)"),
        ({"input": (0, 13)}, MatloomError, "must hold something"),
        ({"input": (10**12, 13)}, MatloomError, "fit the core"),
        ({"input": (600, 13)}, CapacityError, "more memory"),
    ],
)
def test_bad_shapes_are_refused(inputs, error, cause):
    with pytest.raises(error, match=cause):
        build_standalone(exported("mlp")[0], vary(ARCH, memory_bytes=16384), inputs)


def test_an_image_holds_no_value_that_the_host_clipped():
    """A norm's mean gives each step a larger weight, the shorter the sequence."""
    model = torch.nn.InstanceNorm1d(4)
    bundle = matloom.export_model(model, torch.randn(1, 4, 16_000))
    [spec] = bundle.graph.inputs
    assert build_standalone(bundle, "axi-16x16", {spec.name: (1, 4, 100)}).memory
    with pytest.raises(MatloomError, match="past its range"):
        build_standalone(bundle, "axi-16x16", {spec.name: (1, 4, 4)})
