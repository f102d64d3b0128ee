"""Running a bundle on a file of any size, and answering in the user's terms."""

import os
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from matloom.data.description import Description
from matloom.data.limits import PathLike
from matloom.data.samples import GivenTexts, Source
from matloom.host import spreadsheet
from matloom.host.chunks import Chunks, SelectedChunks
from matloom.host.driver import Net
from matloom.host.ranges.measuring import Wrong
from matloom.host.results import Results, gathering
from matloom.host.stats import Stats
from matloom.spec.model.bundle import Bundle
from matloom.spec.model.graph import named_outputs
from matloom.spec.model.signature import Arrays
from matloom.support.errors import MatloomError
from matloom.support.files import check_output, replacing

from . import tabulate
from .classify import Classes
from .inputs import read_inputs, release

#: The driver sorts so many texts by length at a time. Their results are a row each, and so small.
_SORTED_TEXTS = 1024


@dataclass(frozen=True)
class Answers:
    """What `run` returns."""

    #: Each sample's file or text, or else its number from 1.
    names: Sequence[str]
    #: The shape of each output that was kept, by its name.
    shapes: dict[str, tuple[int, ...]]
    #: Those outputs, unless they went to a file or were ranked.
    outputs: dict[str, NDArray[Any]] | None
    #: For each sample, the `label` and the `score` of its best classes, if they were asked for.
    top: list[list[dict[str, Any]]] | None
    #: The indices of the samples whose answers are wrong, if the net was told only to warn of them.
    wrong: list[int]
    #: The figures of the whole file.
    stats: Stats


def run(
    net: Net,
    data: Source,
    output: PathLike | None = None,
    *,
    top: int | None = None,
    select: str | None = None,
    score: str | None = None,
    trust: bool = False,
) -> Answers:
    """Run a net on a file or a folder, as `matloom run` does. `output` is .npy, .npz or .csv."""
    job = FileRun(net.bundle, data, output, top=top, select=select, score=score, trust=trust)
    return job.run(net)


class FileRun:
    """A bundle, its inputs, and what is to become of its results.

    Making one refuses all that can be refused without a core, whose upload may take minutes.
    """

    def __init__(
        self,
        bundle: Bundle,
        data: Source | GivenTexts,
        output: PathLike | None,
        *,
        top: int | None,
        select: str | None,
        score: str | None,
        trust: bool,
    ) -> None:
        files: list[Any] = list(data) if isinstance(data, list | tuple) else [data]
        if isinstance(data, GivenTexts):
            files = []
        elif not files or not all(isinstance(file, str | os.PathLike) for file in files):
            raise MatloomError("run takes a path, or a list of paths. For arrays, call the net.")
        if top is not None and not (isinstance(top, int) and top > 0):
            raise MatloomError(f"top must be a whole number of 1 or more, not {top!r}.")
        self._top, self._output = top, None if output is None else Path(output)
        self._suffix = self._output.suffix.lower() if self._output else None
        if self._output:
            check_output(self._output, *files)
        names = [name for name, _ in named_outputs(bundle.outputs)]
        self._wanted = self._choose_outputs(names, select)
        #: The outputs that are left out though the user did not choose.
        self.left_out = [] if select else names[len(self._wanted) :]
        description = Description.from_metadata(bundle.metadata)
        self._classes = Classes.of(bundle.graph, description, self._wanted[0], score)

        inputs = read_inputs(data, bundle, trust)
        self.dataset = inputs.dataset
        masking = bundle.graph.masking
        least = _SORTED_TEXTS if masking and masking.is_pooled else 1
        are_uneven = len(inputs.parts) > 1
        self._parts = [
            SelectedChunks(bundle.graph, bundle.selection, arrays, are_uneven)
            if bundle.selection
            else Chunks(bundle.graph, arrays, least, are_uneven)
            for arrays in inputs.parts
        ]
        self.samples = sum(chunks.samples for chunks in self._parts)
        if self._suffix == ".csv":
            spreadsheet.check_size(self.samples)
        self._check_finite()
        #: The figures of what has run, which a `RangeError` leaves here.
        self.stats = Stats()

    def _choose_outputs(self, names: list[str], select: str | None) -> list[str]:
        if self._suffix not in (".npy", ".npz", ".csv", None):
            raise MatloomError(
                f"Results are NumPy or CSV files: name {self._output} *.csv, *.npy or *.npz."
            )
        if select is not None and select not in names:
            raise MatloomError(f"There is no output {select!r}. Choose {', '.join(names)}.")
        if select is not None:
            return [select]
        keeps_all = self._suffix == ".npz" or not (self._output or self._top)
        return names if keeps_all else names[:1]

    def _chunks(self) -> Iterator[tuple[int, int, Chunks, Arrays]]:
        """Yield each chunk with its first sample in the whole input, its size, and its part."""
        first = 0
        for chunks in self._parts:
            for start, chunk in chunks:
                yield first + start, chunks.size(start), chunks, chunk
                release(chunk)
            first += chunks.samples

    def _check_finite(self) -> None:
        """The driver refuses these too, but only when it gets to them."""
        for start, _, chunks, chunk in self._chunks():
            for name, array in chunk.items():
                # A mask may hold minus infinity, so that is left to the driver.
                if array.dtype.kind == "f" and not np.all(is_valid := array < np.inf):
                    axis = chunks.input_axes.get(name)
                    where = ""
                    if axis is not None:
                        sample = start + int(np.nonzero(~is_valid)[axis].min())
                        where = f", first in {self.dataset.place(sample)}"
                    raise MatloomError(
                        f"The input {name} holds NaN or infinity{where}. Fill those values in, or "
                        "leave their samples out."
                    )

    def run(self, net: Net, progress: Callable[[int], object] = lambda samples: None) -> Answers:
        """Compute the results. `progress` is told how many more samples are done.

        The whole input runs before a `RangeError`, so that it has every wrong sample. No file is
        written then.
        """
        self.stats = Stats()
        with gathering(self._output, self.samples) as results:
            wrong: list[Wrong] = []
            for start, size, chunks, chunk in self._chunks():
                outputs, found = net.measured(chunk)
                self._store(results, outputs, chunks, start)
                if not start:
                    self._check_answerable(results.by_sample(self._wanted[0]).shape)
                wrong += [each._replace(sample=start + each.sample) for each in found]
                self.stats = added_stats(self.stats, net.stats, net.arch.cells)
                progress(size)
            if wrong:
                net.report(wrong, results.mapped(), self.place)
            return self._answer(results, [each.sample for each in wrong])

    def place(self, sample: int) -> str:
        """Say where a sample is in the input, given its index."""
        is_cut = self._parts[0].input_axes or len(self.dataset.names or ()) == 1
        return self.dataset.place(sample) if is_cut else "the input as a whole"

    def _store(self, results: Results, outputs: Any, chunks: Chunks, start: int) -> None:
        for (name, part), axis in zip(named_outputs(outputs), chunks.output_axes, strict=True):
            if name not in self._wanted:
                continue
            samples = chunks.as_samples(part)
            if not results.fits(name, samples):
                raise MatloomError(
                    f"The output {name} has another shape for {self.dataset.place(start)} than "
                    "for the samples before it, so they make no one array. Run each by itself."
                )
            results.write(name, samples, axis, start)

    def _check_answerable(self, shape: tuple[int, ...]) -> None:
        """Refuse, as soon as their shape is known, results that cannot be given as asked."""
        if self._top:
            self._classes.check(shape[1:])
        if self._suffix == ".csv":
            spreadsheet.check_size(shape[0], len(self._header(shape)))

    def _header(self, shape: tuple[int, ...]) -> list[str]:
        return tabulate.header(self._wanted[0], shape[1:], self._classes, self._top)

    def _answer(self, results: Results, wrong: list[int]) -> Answers:
        values = results.by_sample(self._wanted[0])
        names = self.dataset.names
        if names is None or len(names) != len(values):
            names = _Numbers(len(values))
        top = [self._classes.best(sample, self._top) for sample in values] if self._top else None
        if self._output and self._suffix == ".csv":
            rows = tabulate.value_rows(names, values, self._classes)
            rows = rows if top is None else tabulate.top_rows(names, top)
            with replacing(self._output) as draft:
                spreadsheet.write_csv(draft, chain([self._header(values.shape)], rows))
        elif self._output:
            del values  # Windows cannot move a file that is mapped.
            results.save(self._output)
        outputs = None if self._output or self._top else results.load()
        return Answers(names, results.shapes, outputs, top, wrong, self.stats)


class _Numbers(Sequence[str]):
    """The names "1", "2" and so on, which take no memory."""

    def __init__(self, count: int) -> None:
        self._numbers = range(1, count + 1)

    def __len__(self) -> int:
        return len(self._numbers)

    def __getitem__(self, index: Any) -> Any:
        found = self._numbers[index]
        return list(map(str, found)) if isinstance(found, range) else str(found)


def added_stats(total: Stats, call: Stats, cells: int) -> Stats:
    macs = total.macs + call.macs
    cycles = None if call.cycles is None else (total.cycles or 0) + call.cycles
    counters = Counter(total.counters)
    counters.update(call.counters)
    return replace(
        call,
        macs=macs,
        cycles=cycles,
        utilization=macs / (cycles * cells) if cycles else None,
        link_bytes=total.link_bytes + call.link_bytes,
        saturations=total.saturations + call.saturations,
        counters=dict(counters),
    )
