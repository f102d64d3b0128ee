"""Make sure of Icarus, and of a Verilator that cocotb accepts.

If those in FOLDER/bin or on PATH will not do, both are installed into FOLDER. That needs no conda,
and it also mends a FOLDER whose programs no longer run.
"""

import argparse
import asyncio
import os
import sys
import tempfile
from pathlib import Path

import filelock
import rattler

from matloom.sim import tools

SPECS = [f"verilator>={tools.OLDEST_VERILATOR_FOR_COCOTB}", "iverilog"]
#: Verilator's makefiles need these, and they take a gigabyte. matloom runs the compiler itself.
UNWANTED = ("gxx", "clang", "python", "make", "flex")
#: Enough for the download on a slow line.
LIMIT_SECONDS = 1800
#: A file that is there while the folder is being filled. A program may run before its data comes.
UNFINISHED = "unfinished"


def problems(folder: Path) -> list[str]:
    if (folder / UNFINISHED).exists():
        return [f"The last installation into {folder} did not finish."]
    found = tools.verilator(tools.OLDEST_VERILATOR_FOR_COCOTB), tools.icarus()
    return [tool.problem for tool in found if tool.problem]


def needed(records: list[rattler.RepoDataRecord]) -> list[rattler.RepoDataRecord]:
    """Return the simulators and what they depend on, without what only UNWANTED brings."""
    by_name = {record.name.normalized: record for record in records}
    chosen, pending = {}, ["verilator", "iverilog"]
    while pending:
        name = pending.pop()
        if name in by_name and name not in chosen and not name.startswith(UNWANTED):
            chosen[name] = by_name[name]
            pending += [spec.split()[0] for spec in by_name[name].depends]
    return list(chosen.values())


async def install(folder: Path, channel: str) -> None:
    # Downloads are not kept: installed files are hard links to them, and share any damage.
    with tempfile.TemporaryDirectory(dir=folder) as downloads:
        records = await rattler.solve(
            [channel],
            SPECS,
            gateway=rattler.Gateway(cache_dir=Path(downloads, "index")),
            virtual_packages=rattler.VirtualPackage.detect(),
        )
        (folder / UNFINISHED).touch()
        await rattler.install(
            needed(records),
            folder,
            cache_dir=Path(downloads, "packages"),
            installed_packages=[],  # Write every file again, and remove none.
            show_progress=sys.stderr.isatty(),
        )
        (folder / UNFINISHED).unlink()


def provide(folder: Path, channel: str) -> list[str]:
    """Install the simulators if need be, and return what is still wrong with them."""
    if not (faults := problems(folder)):
        return []
    print(*faults, f"Installing Verilator and Icarus into {folder}", sep="\n", flush=True)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        # Checkouts share the folder, and another may be filling it.
        with filelock.FileLock(folder / "lock", timeout=LIMIT_SECONDS):
            if problems(folder):
                asyncio.run(asyncio.wait_for(install(folder, channel), LIMIT_SECONDS))
    except Exception as error:  # rattler's errors have no common class
        return [f"{type(error).__name__}: {error}"]
    return problems(folder)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, metavar="FOLDER")
    parser.add_argument("channel", help="conda-forge, or the address of a mirror of it")
    args = parser.parse_args()
    folder = args.folder.expanduser().absolute()
    os.environ["PATH"] = os.pathsep.join([str(folder / "bin"), *os.get_exec_path()])
    if faults := provide(folder, args.channel):
        remedy = (
            f"The tests need Icarus Verilog, and Verilator {tools.OLDEST_VERILATOR_FOR_COCOTB} or "
            f"newer. Run make again once {args.channel} can be reached, or give make a mirror of "
            f"conda-forge as CHANNEL=URL, or put both programs on PATH and delete {folder}. "
            "`make demo` needs neither."
        )
        print("Installing them failed.", *faults, remedy, sep="\n", file=sys.stderr)
    return 1 if faults else 0


if __name__ == "__main__":
    status = main()
    # rattler's threads cannot be stopped, and can crash an interpreter that is shutting down
    # (pyo3-async-runtimes, issue 40). So leave without a shutdown.
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(status)
