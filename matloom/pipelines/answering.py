"""What `run` answers with a pipeline: entities, words, spans, classes, speech, boxes and masks."""

import json
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from matloom.data import detections, pictures, sound
from matloom.data.description import Description
from matloom.data.folders import files_of_kind, name_the_rest
from matloom.data.recordings import read_recording
from matloom.data.samples import GivenTexts
from matloom.data.tables.file import TableFile
from matloom.data.tables.texts import read_texts
from matloom.host.driver import Net
from matloom.host.generate.sampling import LENGTH
from matloom.host.ranges.measuring import Wrong
from matloom.host.stats import Stats
from matloom.spec.model.bundle import Bundle
from matloom.spec.model.graph import named_outputs
from matloom.support.errors import MatloomError
from matloom.tasks.generate import generate
from matloom.tasks.run import added_stats

from .tasks import BOXES, ENTITIES, MASKS, QUESTIONS, SEGMENTS, SPEECH, ZERO_SHOT, tasks_of

#: One of a sample's answers, with the keys that transformers gives it.
Finding = dict[str, Any]

#: A longer recording is heard in pieces of this many seconds, which overlap. Attention over all of
#: it would take time and memory by the square of its length.
_PIECE_SECONDS = 20
#: The windows of a long text overlap by this share of their tokens.
_OVERLAP = 1 / 4
#: The words that are offered for a mask, unless the user says.
_WORDS = 5


def answered_task(bundle: Bundle, description: Description, has_classes: bool) -> str | None:
    """Return the bundle's task, if `AnswerRun` is what answers it."""
    offered = tasks_of(bundle, description)
    if has_classes:
        knows_entailment = any(x.lower().startswith("entail") for x in description.labels)
        if ZERO_SHOT not in offered or not knows_entailment:
            raise MatloomError(
                "--classes needs a model that was trained on entailment, such as "
                "hf:facebook/bart-large-mnli. Leave it out to get this model's own classes."
            )
        return ZERO_SHOT
    if detections.finds(description):
        return description.task
    return offered[0] if offered and offered[0] in _ANSWERS else None


def picture_files(path: Path) -> list[Path]:
    return _files(path, pictures.SUFFIXES, "a picture")


class OnlyNumbers(MatloomError):
    """A table holds token ids, which a pipeline cannot take."""


@dataclass(frozen=True)
class Findings:
    #: Each sample's text or file, and its answers.
    names: Sequence[str]
    answers: list[list[Finding]]
    #: The samples whose answers are wrong, if the net was told only to warn of them.
    wrong: list[int]
    stats: Stats


class AnswerRun:
    """A bundle, and the samples to answer. As with a `FileRun`, making one needs no core."""

    def __init__(
        self,
        bundle: Bundle,
        task: str,
        data: TableFile | GivenTexts,
        top: int | None = None,
        classes: Sequence[str] = (),
    ) -> None:
        self._task, self._top, self._classes = task, top, list(classes)
        self._description = Description.from_metadata(bundle.metadata)
        #: Each text, pair or file, by its place.
        self._samples = self._read(data)
        self.samples = len(self._samples)
        #: The figures of what has run, which a `RangeError` leaves here.
        self.stats = Stats()

    def place(self, sample: int) -> str:
        return list(self._samples)[sample]

    def _read(self, data: TableFile | GivenTexts) -> dict[str, Any]:
        if self._task in (BOXES, SEGMENTS, SPEECH):
            if isinstance(data, GivenTexts):
                raise MatloomError("The model takes no text. Give it a file, or a folder.")
            is_sound, path = self._task == SPEECH, Path(data)
            files = (
                _files(path, sound.SUFFIXES, "a sound file") if is_sound else picture_files(path)
            )
            return {file.name: file for file in files}
        if (tokenizer := self._description.tokenizer) is None:
            raise MatloomError(f"The bundle has no tokenizer: {self._description.unkept}.")
        tokenizer = replace(tokenizer, pairs=self._task == QUESTIONS)
        texts = data.texts if isinstance(data, GivenTexts) else read_texts(data, tokenizer)
        if texts is None:
            raise OnlyNumbers(
                f"{data} holds only numbers. For those, name an output with --select."
            )
        if self._task in (MASKS, ZERO_SHOT):
            # The pipeline would cut a text that is too long, and say nothing.
            tokenizer.encode(self._longest_inputs(texts), str(data))
        mask = self._description.pretrained and self._description.pretrained.mask_token
        for place, text in texts.items():
            if self._task == MASKS and mask and mask not in text:
                raise MatloomError(f"{data}, {place} has no {mask}. Put that in a word's place.")
        return dict(texts)

    def _longest_inputs(self, texts: Any) -> Any:
        if not self._classes:
            return texts
        claim = _CLAIM.format(max(self._classes, key=len))
        return {place: (text, claim) for place, text in texts.items()}

    def run(self, net: Net, progress: Callable[[int], object] = lambda samples: None) -> Findings:
        """Every sample runs before a `RangeError`, so that it has all the wrong ones."""
        self.stats = Stats()
        answers: list[list[Finding]] = []
        wrong: dict[int, Wrong] = {}

        def compute(net: Net, inputs: dict[str, Any]) -> Any:
            outputs, found = net.measured(inputs)
            self.stats = added_stats(self.stats, net.stats, net.arch.cells)
            for each in found:
                wrong.setdefault(len(answers), each._replace(sample=len(answers)))
            return outputs

        answer = self._answerer(net, compute)
        for sample in self._samples.values():
            answers.append(_best(answer(sample), None if self._task == MASKS else self._top))
            progress(1)
        net.report(list(wrong.values()), answers, self.place)
        return Findings(list(map(_name, self._samples.values())), answers, list(wrong), self.stats)

    def _answerer(self, net: Net, compute: Any) -> Callable[[Any], list[Finding]]:
        if self._description.generation is not None:
            return partial(self._transcript, net)
        if detections.finds(self._description):
            return partial(self._found, net, compute)
        from .factory import pipeline

        pipe = pipeline(net, self._task)
        pipe.model.compute = compute
        return partial(_ANSWERS[self._task], self, pipe)

    def _found(self, net: Net, compute: Any, file: Path) -> list[Finding]:
        """Answer with a detector or a segmenter that is not one of transformers'."""
        description, is_selected = self._description, net.bundle.selection is not None
        assert description.pictures
        picture = pictures.opened(file, description.pictures)
        inputs = {net.bundle.graph.inputs[0].name: description.pictures(picture)[None]}
        outputs = [y[0] if len(y) == 1 else y for _, y in named_outputs(compute(net, inputs))]
        operators = self.stats.host_ops + detections.host_operators(description, is_selected)
        self.stats = replace(self.stats, host_ops=operators)
        return detections.find(outputs, description, (picture.height, picture.width), is_selected)

    def _transcript(self, net: Net, file: Path) -> list[Finding]:
        stream = generate(net, file)
        text = "".join(map(str, stream))
        if stream.stop_reason == LENGTH:
            warnings.warn(
                f"{file.name}: the transcript was cut short. Use `matloom generate` with --tokens.",
                stacklevel=2,
            )
        self.stats = added_stats(self.stats, net.stats, net.arch.cells)
        return [{"text": text.strip()}]

    def _entities(self, pipe: Any, text: str) -> list[Finding]:
        assert self._description.tokenizer
        model = json.loads(self._description.tokenizer.definition)["model"]
        # Whole words can be told only where a tokenizer marks the pieces that continue one.
        strategy = "first" if model.get("continuing_subword_prefix") else "simple"
        longest = self._description.tokenizer.max_length
        stride = longest and int(longest * _OVERLAP)
        found = pipe(text, aggregation_strategy=strategy, stride=stride)
        return [each | {"word": text[each["start"] : each["end"]].strip()} for each in found]

    def _words(self, pipe: Any, text: str) -> list[Finding]:
        found = pipe(text, top_k=self._top or _WORDS)
        by_mask = found if isinstance(found[0], list) else [found]
        return [{"mask_index": n, **word} for n, words in enumerate(by_mask) for word in words]

    def _spans(self, pipe: Any, pair: tuple[str, str]) -> list[Finding]:
        found = pipe(question=pair[0], context=pair[1], top_k=self._top or 1)
        return found if isinstance(found, list) else [found]

    def _ranked_classes(self, pipe: Any, text: str) -> list[Finding]:
        found = pipe(text, candidate_labels=self._classes, hypothesis_template=_CLAIM)
        pairs = zip(found["labels"], found["scores"], strict=True)
        return [{"label": label, "score": score} for label, score in pairs]

    def _speech(self, pipe: Any, file: Path) -> list[Finding]:
        rate = pipe.feature_extractor.sampling_rate
        samples = read_recording(file, rate)
        is_long = len(samples) > _PIECE_SECONDS * rate
        return [pipe(samples, **{"chunk_length_s": _PIECE_SECONDS} if is_long else {})]

    def _regions(self, pipe: Any, file: Path) -> list[Finding]:
        found = pipe(pictures.opened(file, self._description.pictures))
        return sorted(found, key=lambda each: -(each["score"] or 0))


#: What a model of entailment is asked about each class. It is transformers' own wording.
_CLAIM = "This example is {}."
_ANSWERS: dict[str, Callable[[AnswerRun, Any, Any], list[Finding]]] = {
    ENTITIES: AnswerRun._entities,
    MASKS: AnswerRun._words,
    QUESTIONS: AnswerRun._spans,
    SPEECH: AnswerRun._speech,
    BOXES: AnswerRun._regions,
    SEGMENTS: AnswerRun._regions,
    ZERO_SHOT: AnswerRun._ranked_classes,
}


def _best(found: list[Finding], count: int | None) -> list[Finding]:
    """Return so many of the highest scores, in the order that they have."""
    ranked = sorted(range(len(found)), key=lambda n: -(found[n].get("score") or 0))
    return [found[n] for n in sorted(ranked[:count])]


def _files(path: Path, suffixes: Sequence[str], kind: str) -> list[Path]:
    if not path.is_dir():
        return [path]
    if not (files := files_of_kind(path, suffixes)):
        raise MatloomError(f"Nothing in {path} is {kind}. Give a file, or a folder of such files.")
    name_the_rest(path, files, kind)
    return files


def _name(sample: Any) -> str:
    if isinstance(sample, Path):
        return sample.name
    return sample if isinstance(sample, str) else " | ".join(sample)
