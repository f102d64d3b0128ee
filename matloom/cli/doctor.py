"""Show what is installed, what works with it, and how to get the rest."""

import argparse
import platform
import shutil
from dataclasses import asdict
from typing import TYPE_CHECKING

import matloom
from matloom.support.text_table import TextTable

from . import options
from .output import show

if TYPE_CHECKING:
    from matloom.sim.tools import Tool


def configure(parser: argparse.ArgumentParser) -> None:
    options.add_json(parser)


def run(args: argparse.Namespace) -> None:
    from serial.tools.list_ports import comports

    from matloom.support.cache import cache_folder

    needs = _needs()
    ports = {port.device: port.description for port in comports() if port.vid}
    rows = [
        (job, "no" if any(tool.problem for tool in tools) else "yes", ", ".join(map(_label, tools)))
        for job, tools in needs.items()
    ]
    problems: dict[str, list[str]] = {}
    for tool in dict.fromkeys(tool for tools in needs.values() for tool in tools if tool.problem):
        problems.setdefault(tool.remedy, []).append(str(tool.problem))
    figures = {
        "matloom": matloom.__version__,
        "python": platform.python_version(),
        "cache": str(cache_folder()),
        "serial_ports": ports,
        "jobs": {
            job: {"ready": ready == "yes", "tools": list(map(asdict, needs[job]))}
            for job, ready, _ in rows
        },
    }
    show(
        args,
        figures,
        f"matloom {matloom.__version__} on Python {platform.python_version()}",
        TextTable("", ("job", "ready", "with"), rows),
        *("\n".join([*causes, f"  {remedy}"]) for remedy, causes in problems.items()),
        f"USB serial ports: {', '.join(f'{k} ({v})' for k, v in ports.items()) or 'none'}\n"
        f"Exported models, built simulators and bitstreams: {cache_folder()}",
    )


def _needs() -> dict[str, list["Tool"]]:
    from matloom.sim.tools import package, survey

    from .packages import JOBS, LITEX_JOB

    needs = {job: [package(name, extra) for name in names] for job, (extra, names) in JOBS.items()}
    needs[LITEX_JOB].append(_riscv_compiler())
    simulators = {f"run on {target}": tools for target, tools in survey().items()}
    return needs | {"flash a board": [_programmer()]} | simulators


def _programmer() -> "Tool":
    from matloom.sim.tools import Tool

    path = shutil.which("openFPGALoader")
    problem = None if path else "openFPGALoader was not found on PATH."
    remedy = "Install it: `sudo apt install openfpgaloader`, or `brew install openfpgaloader`."
    return Tool("openFPGALoader", path, None, problem, remedy)


def _riscv_compiler() -> "Tool":
    from matloom.boards.soc import compiler
    from matloom.sim.tools import Tool

    path = compiler.find_compiler()
    problem = None if path else "No RISC-V compiler was found on PATH."
    return Tool("RISC-V GCC", path, None, problem, compiler.REMEDY)


def _label(tool: "Tool") -> str:
    return f"{tool.name} {tool.version or ''}".strip() if tool.path else f"{tool.name} (missing)"
