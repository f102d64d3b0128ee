"""Keys and values as state: how they lie, the nodes that keep them, and those that use them.

Heads that share their keys and values, as in grouped-query attention, are stored once and
multiplied together.
"""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from matloom.spec.core.stream import ceil_div
from matloom.spec.model.causality import Cache
from matloom.spec.model.graph import Node, Ref
from matloom.spec.model.signature import Arrays

from .cache import PAGE, Cells

Shape = tuple[int, ...]

#: After the name of a list of rows: the rows of an encoder's last page.
_LAST_PAGE = " of the last page"


class Nodes(list[Node]):
    """Collects nodes that have one stem to their names."""

    def __init__(self, stem: str, module: str) -> None:
        super().__init__()
        self._stem, self._module = stem, module

    def add(self, op: str, **args: Any) -> Ref:
        self.append(Node(f"{self._stem}@{op}{len(self)}", op, args, self._module))
        return Ref(self[-1].name)

    def reshaped(self, x: Ref, *shape: int) -> Ref:
        return self.add("reshape", x=x, shape=list(shape))


class CacheLayout(NamedTuple):
    """How the keys or the values of one attention lie in a state of `cells` cells.

    Each head has a row for each cell, so the keys that it attends over are consecutive, and `put`
    writes listed rows. The array takes values transposed, which takes time. So an encoder's values,
    which are written once and read for every token, are stored transposed: each channel has a row
    for each page.
    """

    cache: Cache
    cells: int
    #: Whether new rows come head by head, and not token by token. Either spares some a copy.
    by_heads: bool = False

    @property
    def state(self) -> Node:
        shape: Shape = self._lines * self._places, PAGE if self._is_transposed else self.cache.size
        if self._is_stacked:
            shape = self._lines, self._places, self.cache.size
        # Unused cells are masked, but other keys than zeros there could count as saturations.
        return Node(self.cache.name, "state", {"shape": shape, "initial": 0})

    @property
    def row_list(self) -> str:
        """The name of an input that `row_lists` fills. States that lie alike share it."""
        kind = self._is_stacked, self._is_transposed, self.by_heads
        return f"@rows {self._lines, self._places, *kind}"

    def row_lists(self, cells: Cells) -> Arrays:
        """Return the inputs that list the rows of the state which hold some cells."""
        if self._is_stacked:
            return {self.row_list: cells}
        places = cells[::PAGE] // PAGE if self._is_transposed else cells
        rows = self._places * np.arange(self._lines)[:, None] + places
        if self._is_transposed:
            return {self.row_list: rows[:, :-1], self.row_list + _LAST_PAGE: rows[:, -1]}
        return {self.row_list: (rows if self.by_heads else rows.T).ravel()}

    def put(self, nodes: Nodes, new: Ref, shape: Shape) -> Ref:
        """Add nodes that store some positions of the cache's source, and return the state."""
        cache, count = self.cache, shape[self.cache.axis]
        *heads, codes = (axis for axis in range(len(shape)) if axis != cache.axis)
        axes = [*heads, cache.axis, codes] if self.by_heads else [cache.axis, *heads, codes]
        rows = nodes.add("permute", x=new, axes=axes)
        nodes.append(self.state)
        if self._is_transposed:
            return self._put_pages(nodes, nodes.reshaped(rows, count, cache.width), count)
        rows = nodes.reshaped(rows, -1, *[self._lines] * self._is_stacked, cache.size)
        return nodes.add("put", state=Ref(cache.name), x=rows, rows=Ref(self.row_list))

    def _put_pages(self, nodes: Nodes, rows: Ref, count: int) -> Ref:
        """The last page has the last positions, as `EncoderInput.cells` says."""
        if count < PAGE:
            repeating_the_last = np.minimum(np.arange(PAGE), count - 1)
            rows, count = nodes.add("take", x=rows, indices=repeating_the_last, axis=0), PAGE
        channels, state = nodes.add("permute", x=rows, axes=[1, 0]), Ref(self.cache.name)
        last = nodes.add("slice", x=channels, axis=1, start=count - PAGE, stop=count)
        if pages := ceil_div(count, PAGE) - 1:
            others = nodes.add("slice", x=channels, axis=1, start=0, stop=pages * PAGE)
            others = nodes.reshaped(others, -1, pages, PAGE)
            nodes.add("put", state=state, x=others, rows=Ref(self.row_list))
            # The next put must start from the state as this one leaves it.
            nodes.append(self.state)
        return nodes.add("put", state=state, x=last, rows=Ref(self.row_list + _LAST_PAGE))

    def operand(self, nodes: Nodes, state: Ref, window: range) -> Ref:
        """Add views of some cells as the second operand of their product."""
        cache, heads = self.cache, len(self.cache.heads)
        inner = (cache.size, self.cells) if self._is_transposed else (self.cells, cache.size)
        x = nodes.reshaped(state, *cache.heads, *inner)
        axis = heads + self._is_transposed
        x = nodes.add("slice", x=x, axis=axis, start=window.start, stop=window.stop)
        if cache.by_columns:
            x = nodes.add("permute", x=x, axes=[*range(heads), heads + 1, heads])
        if self._is_transposed:
            x = nodes.add("permute", x=x, axes=[*range(heads), heads + 1, heads])
        return x

    @property
    def _is_transposed(self) -> bool:
        return self.cache.of_source and not self.cache.by_columns

    @property
    def _is_stacked(self) -> bool:
        """An encoder's keys are a matrix for each head. A block of them is stored as it is made."""
        return self.cache.of_source and self.cache.by_columns

    @property
    def _lines(self) -> int:
        return self.cache.width if self._is_transposed else math.prod(self.cache.heads)

    @property
    def _places(self) -> int:
        return self.cells // PAGE if self._is_transposed else self.cells


Layouts = Mapping[Cache, CacheLayout]
