"""The two places where a step's graphs run: the core, and the host in real numbers."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Mapping
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
from numpy.typing import NDArray

from matloom.spec.model import operators, real
from matloom.spec.model.evaluate import evaluate
from matloom.spec.model.graph import Graph
from matloom.spec.model.signature import Arrays

from ..workspace import Workspace
from .cache import EncoderInput, KVCache
from .preparation import Preparation
from .steps import LOGITS, Steps


class Backend(ABC):
    """Runs graphs on states of its own, and knows which of a cache's cells those hold."""

    def __init__(self, steps: Steps, cache: KVCache) -> None:
        self._trace = steps.first
        self.preparation = Preparation(steps, cache, self._on_host)
        #: By cell: the cache's stamp for what was computed there, and the length of the trace.
        self.stamps = np.full(cache.capacity, -1, np.int64)
        self.lengths = np.zeros(cache.capacity, np.intp)
        #: The sources that have been encoded, each with the list of pages that it had then.
        self.encoded: WeakKeyDictionary[EncoderInput, list[int]] = WeakKeyDictionary()

    def forget(self) -> None:
        self.stamps.fill(-1)
        self.encoded.clear()

    @abstractmethod
    def run(
        self,
        key: Hashable,
        graph: Callable[[], Graph],
        inputs: Arrays,
        must_fit: bool = True,
        open_keys: Mapping[str, int] = {},
    ) -> bool:
        """Run the graph that `key` stands for. Return False if there is too little memory."""

    def logits(self, row: int) -> NDArray[np.float32]:
        """Return one row of the last pass's logits."""
        logits = operators.dequantize(self._codes(row), self._trace.scale, self._trace.offset)
        return logits.astype(np.float32)

    @abstractmethod
    def _codes(self, row: int) -> NDArray[Any]: ...

    @abstractmethod
    def _on_host(self, graph: Graph, inputs: Arrays) -> tuple[Any, int]: ...


class OnCore(Backend):
    def __init__(self, steps: Steps, cache: KVCache, workspace: Workspace) -> None:
        super().__init__(steps, cache)
        self._workspace = workspace

    def run(
        self,
        key: Hashable,
        graph: Callable[[], Graph],
        inputs: Arrays,
        must_fit: bool = True,
        open_keys: Mapping[str, int] = {},
    ) -> bool:
        routine = self._workspace.routine(
            key, graph, inputs, must_fit=must_fit, open_keys=open_keys
        )
        if routine:
            self._workspace.run(routine, inputs)
        return routine is not None

    def _codes(self, row: int) -> NDArray[Any]:
        return self._workspace.read(LOGITS, row)

    def _on_host(self, graph: Graph, inputs: Arrays) -> tuple[Any, int]:
        return evaluate(graph, inputs)


class InRealNumbers(Backend):
    """What the core's logits are measured against. It computes nothing until a text is suspect."""

    def __init__(self, steps: Steps, cache: KVCache) -> None:
        super().__init__(steps, cache)
        self._states: dict[str, Any] = {}

    def run(
        self,
        key: Hashable,
        graph: Callable[[], Graph],
        inputs: Arrays,
        must_fit: bool = True,
        open_keys: Mapping[str, int] = {},
    ) -> bool:
        real.evaluate(graph(), inputs, states=self._states)
        return True

    def _codes(self, row: int) -> NDArray[Any]:
        return np.asarray(self._states[LOGITS][row])

    def _on_host(self, graph: Graph, inputs: Arrays) -> tuple[Any, int]:
        return real.evaluate(graph, inputs), 0
