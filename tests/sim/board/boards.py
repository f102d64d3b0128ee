"""Virtual boards for tests."""

import threading
from contextlib import closing, contextmanager
from functools import cache

import pytest

from matloom.boards.catalog import BOARDS
from matloom.sim.board.model import compile_board
from matloom.sim.board.serving import pseudo_terminal, serve
from matloom.sim.board.virtual import VirtualBoard


def with_slow_ones(names):
    """Mark all but one board of each kind of memory as slow: each takes a while to compile."""
    quick = ("icebreaker", "ulx3s-12f")
    return [pytest.param(name, marks=() if name in quick else pytest.mark.slow) for name in names]


@cache
def library(name):
    return compile_board(BOARDS[name], BOARDS[name].arch)


def virtual(name, **options):
    return VirtualBoard(
        library(name), BOARDS[name].arch, **{"host_baud": BOARDS[name].baud} | options
    )


@contextmanager
def served(name):
    """Yield the path of a virtual board's serial port."""
    stop = threading.Event()
    with closing(virtual(name)) as board, pseudo_terminal() as (terminal, path):
        server = threading.Thread(target=serve, args=(board, terminal, stop))
        server.start()
        try:
            yield path
        finally:
            stop.set()
            server.join()
