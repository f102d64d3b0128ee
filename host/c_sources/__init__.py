"""The C driver for the AXI core, and the header that describes one model to it."""

import math
import re
import textwrap
from collections.abc import Iterable, Mapping
from importlib import resources
from typing import Any

import numpy as np

from matloom.spec.link import registers
from matloom.spec.model.fixed import SEGMENTS

DRIVER = ("matloom.c", "matloom.h")


def c_sources(description: Mapping[str, Any]) -> dict[str, str]:
    """Return every file that a C program needs, by name, for a `Standalone.description`."""
    files = {name: (resources.files(__name__) / name).read_text("utf-8") for name in DRIVER}
    return files | {
        "matloom_registers.h": registers.c_header(),
        "matloom_model.h": _model_header(description),
    }


def _model_header(model: Mapping[str, Any]) -> str:
    lines = [
        "/* Where one model's tensors lie in the core's memory. Generated; do not edit. */",
        "#ifndef MATLOOM_MODEL_H",
        "#define MATLOOM_MODEL_H",
        "",
        '#include "matloom.h"',
        "",
    ]

    def array(kind: str, name: str, items: Iterable[object]) -> str:
        """Define an array and return its name. C has no empty arrays."""
        if not (text := ", ".join(map(str, items))):
            return "NULL"
        body = textwrap.wrap(text, 96, break_long_words=False, break_on_hyphens=False)
        lines.extend([f"static const {kind} {name}[] = {{", *(f"    {row}" for row in body), "};"])
        return name

    def conversion(owner: str, entry: Mapping[str, Any]) -> str:
        """Hexadecimal floats are exact."""
        scales, offsets = (
            array("double", f"{owner}_{kind}", map(float.hex, entry.get(kind, [])))
            for kind in ("scales", "offsets")
        )
        count, repeat = len(entry.get("scales", [])), entry.get("repeat", 1)
        return f"{{{count}u, {repeat}u, {scales}, {offsets}}}"

    def view(owner: str, entry: Mapping[str, Any]) -> str:
        shape = array("uint32_t", f"{owner}_shape", entry["shape"])
        strides = array("int32_t", f"{owner}_strides", entry["strides"])
        count, rank = math.prod(entry["shape"]), len(entry["shape"])
        return f"{count}u, {entry['address']:#x}u, {rank}u, {shape}, {strides}"

    def flat(owner: str, slot: Mapping[str, Any]) -> str:
        limits = slot.get("flat", {"shape": [], "box": [], "span": 0, "zeros": False})
        shape, box = (array("uint32_t", f"{owner}_{key}", limits[key]) for key in ("shape", "box"))
        return f"{{{len(limits['shape'])}u, {shape}, {box}, {limits['span']}, {limits['zeros']:d}}}"

    def faint(entry: Mapping[str, Any]) -> str:
        limits = entry.get("faint", {"row": 1, "peak": 0, "span": 0})
        return f"{{{limits['row']}u, {limits['peak']}, {limits['span']}}}"

    inputs, outputs, tables = [], [], []
    for index, entry in enumerate(model["inputs"]):
        name, count = f"matloom_input{index}", math.prod(entry["shape"])
        label = re.sub(r"[^\w.]", "_", entry["name"], flags=re.ASCII)
        lines.append(f"/* {label}: {entry['shape']}{', fixed' if entry['fixed'] else ''} */")
        lines.append(f"#define MATLOOM_INPUT{index}_COUNT {count}u")
        slots = [
            f"{{{slot['address']:#x}u, {conversion(f'{name}_slot{n}', slot)}, "
            f"{slot.get('table', 0):#x}u, {slot.get('rows', 0)}u, "
            f"{faint(slot)}, {flat(f'{name}_slot{n}', slot)}}}"
            for n, slot in enumerate(entry["slots"])
        ]
        listed = array("struct matloom_slot", f"{name}_slots", slots)
        inputs.append(f"{{{count}u, {entry['fixed']:d}, {len(slots)}u, {listed}}}")
        lines.append("")
    for index, entry in enumerate(model["outputs"]):
        name, count = f"matloom_output{index}", math.prod(entry["shape"])
        lines.append(f"#define MATLOOM_OUTPUT{index}_COUNT {count}u")
        fields = view(name, entry), conversion(name, entry), faint(entry)
        outputs.append(f"{{{', '.join(fields)}, {entry.get('float64', False):d}}}")
        lines.append("")
    for index, entry in enumerate(model["tables"]):
        name, flags = f"matloom_table{index}", np.isin(np.arange(SEGMENTS), entry["suspect"])
        bits = array("uint8_t", f"{name}_suspect", np.packbits(flags, bitorder="little"))
        tables.append(f"{{{view(name, entry)}, {bits}}}")
        lines.append("")
    members = {
        "signature": f"{model['signature']:#x}u",
        "bytes": f"{model['bytes']}u",
        "crc32": f"{model['crc32']:#x}u",
        "program": f"{model['program']:#x}u",
        "input_count": len(inputs),
        "inputs": array("struct matloom_input", "matloom_inputs", inputs),
        "output_count": len(outputs),
        "outputs": array("struct matloom_output", "matloom_outputs", outputs),
        "state_bytes": f"{model['state_bytes']}u",
        "table_count": len(tables),
        "tables": array("struct matloom_table", "matloom_tables", tables),
    }
    lines += ["", "static const struct matloom_model matloom_model = {"]
    lines += [f"    .{name} = {value}," for name, value in members.items()]
    return "\n".join([*lines, "};", "", "#endif", ""])
