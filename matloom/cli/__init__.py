"""The command line: the table of commands, and what turns their outcome into an exit status.

A command is the module of its name in this package. Its docstring is its help, `configure(parser)`
adds its arguments, and `run(args)` does the work and may return FAILED. Only the chosen command is
imported, and it imports torch and Amaranth inside `run`, so that help is instant.
"""

import argparse
import gc
import io
import os
import signal
import sys
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, redirect_stdout
from importlib import import_module

from matloom import __version__
from matloom.support.errors import MatloomError, RangeError

from .status import BAD_INPUT, BUG, FAILED, INTERRUPTED, OK, PIPE_CLOSED

COMMANDS = {
    "demo": "train a small classifier and run it on the simulated hardware",
    "export": "turn a PyTorch or ONNX model into a bundle",
    "inspect": "show a bundle's layers, where it fits and how fast it should run",
    "run": "run a bundle on a simulator or a board",
    "generate": "continue a prompt, chat, translate or transcribe",
    "serve": "serve models over HTTP, with OpenAI's interface",
    "verify": "compare a bundle's results with PyTorch's",
    "images": "write weights as memory image files for your own design",
    "verilog": "write the core as Verilog",
    "build": "build a board's bitstream",
    "flash": "load the bitstream into a board",
    "selftest": "check a board's link, memory and array",
    "virtual-board": "serve a simulated board on a pseudo-terminal",
    "bench": "measure the core beside the roofline, PyTorch and SCALE-Sim",
    "doctor": "show what is installed, and how to get the rest",
}

#: New objects between two searches for garbage. A schedule is a great many small objects that all
#: live on, and at Python's default of 700 those searches take an eighth of its time.
_OBJECTS_BETWEEN_COLLECTIONS = 100_000


def main(argv: Sequence[str] | None = None) -> int:
    """Run one command and return its exit status. MATLOOM_DEBUG=1 lets tracebacks through."""
    words = sys.argv[1:] if argv is None else list(argv)
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        status = _dispatch(words)
        sys.stdout.flush()
    except BrokenPipeError:
        # Python flushes again at exit, and would complain a second time.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return PIPE_CLOSED
    except (Exception, KeyboardInterrupt) as error:
        if os.environ.get("MATLOOM_DEBUG") == "1":
            raise
        # Amaranth would list every part of a design that was left half made.
        warnings.filterwarnings("ignore", ".* created but never used")
        status, message = _explain(error)
        print(f"matloom: {message}", file=sys.stderr)
    return status


def _dispatch(words: list[str]) -> int:
    parser = argparse.ArgumentParser(
        prog="matloom",
        description="Run trained PyTorch models on FPGAs.",
        epilog="Start with `matloom demo`. `matloom COMMAND --help` describes a command.",
    )
    parser.add_argument("--version", action="version", version=f"matloom {__version__}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for name, summary in COMMANDS.items():
        subparser = commands.add_parser(name, help=summary, allow_abbrev=False)
        if words[:1] == [name]:
            command = import_module(f"{__name__}.{name.replace('-', '_')}")
            subparser.description = command.__doc__
            command.configure(subparser)
            # So that a mistyped flag is answered with this command's usage.
            parser, words = subparser, words[1:]
            break
    else:
        words = words or ["--help"]
    try:
        args = parser.parse_args(words)
    except SystemExit as stop:
        return BAD_INPUT if stop.code else OK
    # The JSON stays alone on standard output, whatever the user's model prints.
    args.json_stream = sys.stdout
    text_stream = sys.stderr if getattr(args, "json", False) else sys.stdout
    with _as_a_command(), redirect_stdout(text_stream):
        return command.run(args) or OK


@contextmanager
def _as_a_command() -> Iterator[None]:
    """Print a warning as one line, and clean up after SIGTERM as after Ctrl-C."""
    from .output import warnings_as_notes

    previous = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        with warnings_as_notes():
            yield
    finally:
        signal.signal(signal.SIGTERM, previous)


def _explain(error: BaseException) -> tuple[int, str]:
    """Return the exit status and the message for whatever stopped a command."""
    from .packages import missing_package

    if isinstance(error, KeyboardInterrupt):
        return INTERRUPTED, "interrupted."
    if isinstance(error, RangeError):
        return FAILED, f"error: {error} To get the answers all the same, pass --out-of-range warn."
    if isinstance(error, MatloomError | OSError):
        return BAD_INPUT, f"error: {error}"
    if isinstance(error, MemoryError):
        return BAD_INPUT, "error: This computer ran out of memory. Try a smaller input."
    if isinstance(error, ModuleNotFoundError) and (message := missing_package(error)):
        return BAD_INPUT, f"error: {message}"
    return BUG, (
        f"internal error: {type(error).__name__}: {error}\n"
        "Please report it, with the traceback that MATLOOM_DEBUG=1 prints."
    )
