"""Serve models over HTTP, with OpenAI's interface: embeddings, completions, chat, transcriptions
and reranking.

The first line printed is the base URL to give a client. Ctrl-C stops the server.
"""

import argparse
import gc
import logging
import os
import warnings
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from pathlib import Path

from matloom.support.errors import MatloomError

from . import options, output

_KEY_VARIABLE = "MATLOOM_API_KEY"
#: Python's own setting since 3.13. Other commands put off the search for garbage, to end sooner.
_OBJECTS_BETWEEN_COLLECTIONS = 2000


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "bundles",
        nargs="+",
        metavar="BUNDLE",
        help="a file that `matloom export` wrote, or hf:NAME; clients name it by the file's stem, "
        "or by NAME",
    )
    parser.add_argument(
        "--on",
        action="append",
        metavar="TARGET",
        help="emu, sim, a serial port or udp://HOST; give it once for each board (default: emu)",
    )
    options.add_arch(parser, None)
    parser.add_argument(
        "--host", default="127.0.0.1", help="the address to listen on (default: 127.0.0.1)"
    )
    parser.add_argument("--port", type=_port, default=8000, help="0 picks one (default: 8000)")
    parser.add_argument(
        "--api-key",
        metavar="KEY",
        help="what clients must send, which any address but the loopback needs; other users of "
        f"this computer can see it, so prefer the variable {_KEY_VARIABLE}",
    )
    parser.add_argument(
        "--context",
        type=options.positive,
        metavar="TOKENS",
        help="the most tokens of a prompt and its answer (default: 2048, or as many as the model "
        "and the memory allow)",
    )
    parser.add_argument(
        "--queue",
        type=options.positive,
        default=256,
        metavar="REQUESTS",
        help="the most requests that run or wait at once (default: 256)",
    )
    parser.add_argument(
        "--timeout",
        type=options.positive,
        default=300,
        metavar="SECONDS",
        help="the longest that a request waits for its turn (default: 300)",
    )
    options.add_out_of_range(parser)
    options.add_trust(parser)


def run(args: argparse.Namespace) -> None:
    from matloom.serve.jobs import JobQueue
    from matloom.serve.listening import HttpServer, Listener
    from matloom.serve.models import ModelList
    from matloom.serve.service import Service
    from matloom.tasks.bundles import bundle_of

    key = args.api_key if args.api_key is not None else os.environ.get(_KEY_VARIABLE)
    names = _names(args.bundles)
    with closing(Listener(args.host, args.port, key)) as listener:
        bundles = {
            name: bundle_of(given, trust=args.trust, note=output.note)
            for name, given in zip(names, args.bundles, strict=True)
        }
        models, queue = ModelList(bundles, args.context), JobQueue(args.queue, args.timeout)
        service = Service(models, args.on or ["emu"], args.arch, queue, args.out_of_range)
        with _logging_as_notes(), closing(service):
            service.start()
            gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
            server = HttpServer(service, listener.rules)
            with suppress(KeyboardInterrupt):
                print(listener.url, flush=True)
                for model in models:
                    output.note(f"Serving {model.name}, for {model.summary}.")
                server.run([listener.socket])


def _port(text: str) -> int:
    if not text.isdecimal() or int(text) > 65535:
        raise argparse.ArgumentTypeError(f"{text!r} is not a port, from 0 to 65535")
    return int(text)


def _names(bundles: Sequence[str]) -> list[str]:
    names = [_name(given) for given in bundles]
    for name in names:
        if names.count(name) > 1:
            raise MatloomError(f"Two models would be named {name}. Rename one, or leave it out.")
    return names


def _name(given: str) -> str:
    """Clients see the names, so they hold no path of this computer."""
    from matloom.data.pretrained import split_reference

    if not given.startswith("hf:"):
        return Path(given).stem
    name, head = split_reference(given.removeprefix("hf:"))
    if os.path.isdir(name):
        name = os.path.basename(os.path.abspath(name))
    return f"{name}:{head}" if head else name


@contextmanager
def _logging_as_notes() -> Iterator[None]:
    """Print the log and each warning at once. Other commands keep some warnings for their end."""
    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter("matloom: %(asctime)s %(message)s", "%F %T"))
    logging.getLogger().addHandler(handler)
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_: logging.warning("warning: %s", message)
            yield
    finally:
        logging.getLogger().removeHandler(handler)
