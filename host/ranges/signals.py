"""What can go wrong in a part of a long signal, such as a waveform, while the whole looks sound.

A model cuts such a signal into frames, and a norm may then magnify a silent frame. Or it takes the
signal's mean, whose weights are so small that they round unevenly.
"""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from matloom.spec.model import walk
from matloom.spec.model.fixed import Codes
from matloom.spec.model.graph import Graph

#: A *stretch* of this many values is flat if its codes span less than this. wav2vec2's logits can
#: be 8 dB above their error with digital silence, and 18 dB with noise that spans some 55 codes.
STRETCH, FLAT_SPAN = 128, 128
#: Stretches start this many values apart.
_HOP = 32


def has_flat_stretch(codes: Codes) -> NDArray[np.bool_]:
    """Tell the rows that have a flat stretch, unless a row is too short to be cut into frames."""
    if codes.shape[-1] < 2 * STRETCH:
        return np.zeros(codes.shape[:-1], np.bool_)
    starts = np.arange(0, codes.shape[-1], _HOP)
    highest, lowest = (
        sliding_window_view(extreme.reduceat(codes, starts, axis=-1), STRETCH // _HOP, axis=-1)
        for extreme in (np.maximum, np.minimum)
    )
    spans = highest.max(axis=-1).astype(np.int32) - lowest.min(axis=-1)
    return np.asarray((spans < FLAT_SPAN).any(axis=-1))


def is_framed(graph: Graph, sent: str) -> bool:
    """Tell an input over which windows slide before any layer reads it."""
    layers = [node.name for node in graph.nodes if node.op in ("linear", "matmul")]
    early = walk.downstream(graph.nodes, [sent]) - walk.downstream(graph.nodes, layers)
    return any(node.op == "windows" and node.name in early for node in graph.nodes)


def has_coarse_weights(codes: Codes, fewest_codes: int) -> bool:
    """Tell whether a row of a sum's weights that is not all zero stays under so many codes."""
    peaks = np.abs(np.atleast_1d(codes).astype(np.int32)).max(axis=-1, initial=0)
    return bool(((peaks > 0) & (peaks < fewest_codes)).any())
