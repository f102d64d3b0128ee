"""From torch's operators to the real graph, through one table that these modules fill."""

from . import (  # noqa: F401
    convolution,
    elementwise,
    fourier,
    indexing,
    products,
    recurrent,
    reductions,
    shapes,
    writes,
)
