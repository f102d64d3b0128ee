"""An operation on matrices: what a node becomes, and what a stage is made of."""

from dataclasses import dataclass
from typing import NamedTuple

from matloom.spec.model.graph import Node

from .constants import Stream
from .recipes import Recipe, Worker
from .sliding.geometry import Slide
from .sliding.kernels import Banding
from .sliding.operands import Sweep
from .views import Buffer, Matrix


class Kernel(NamedTuple):
    """What an operation has besides, if it slides over its operand, whose rows are pixels."""

    slide: Slide
    #: Both are empty for a pool on the vector unit. Otherwise there is a stream for each band.
    bands: Banding | None
    sweeps: tuple[Sweep, ...]
    #: The model's own products for one result.
    terms: int
    largest: bool
    #: The codes that pad, if any do.
    fill: Buffer | None
    #: The stream with which the lanes copy a patch from elsewhere in the scratchpad.
    unchanged: Stream


@dataclass(eq=False)
class Operation:
    """One operator of the graph, or one copy, on matrices of `rows` rows."""

    recipe: Recipe
    node: Node
    rows: int
    out: Matrix
    #: A stationary operand is transposed, with `out.cols` rows for each `period` of the first.
    operands: tuple[Matrix, ...]
    #: One for each `Pass` of the recipe.
    streams: tuple[Stream, ...]
    period: int
    #: The address of the table that the result passes through.
    table: int | None = None
    kernel: Kernel | None = None
    #: Of a softmax: its rows are square matrices, whose codes above the diagonal are all masked.
    causal: bool = False
    #: Of a layer: each period has the same operand, and takes the layer's next `out.cols` columns.
    by_head: bool = False
    #: Whether it is a stage of its own, so that its operand and its result can both be pinned.
    alone: bool = False

    @property
    def slide(self) -> Slide | None:
        return self.kernel.slide if self.kernel else None

    @property
    def depth(self) -> int:
        """The number of terms in each sum of a product, or 0."""
        if self.kernel and self.kernel.bands:
            return self.kernel.bands.depth
        return self.operands[0].cols if self.recipe.unit is Worker.ARRAY else 0

    @property
    def open_keys(self) -> int:
        """Of a softmax: the leading columns that lie before those of its mask."""
        is_masked = self.node.op == "softmax" and self.recipe.whole_rows and len(self.operands) == 2
        return self.out.cols - self.operands[1].cols if is_masked else 0

    @property
    def matrices(self) -> tuple[Matrix, ...]:
        return *self.operands, self.out

    def is_stationary(self, operand: int) -> bool:
        """Tell whether the array holds an operand, while the other moves through it."""
        return operand == 1 and self.recipe.unit is Worker.ARRAY

    def spreads(self, operand: int) -> bool:
        """Tell whether the vector unit repeats one code along each row. Otherwise the DMA must."""
        repeats = self.operands[operand].col_stride == 0 and not self.kernel
        return repeats and self.recipe.unit is Worker.VECTOR
