"""Finding the answer to a question in a passage, for which transformers 5 has no pipeline."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray
from transformers.pipelines.base import ChunkPipeline

from matloom.support.errors import MatloomError

#: The tokens of a window, of its overlap with the next, and of the longest answer. Models for
#: SQuAD are trained and scored with these.
_WINDOW, _OVERLAP, _LONGEST_ANSWER = 384, 128, 30
_OPTIONS = {"top_k", "max_answer_len", "handle_impossible_answer"}


class QuestionAnsweringPipeline(ChunkPipeline):
    """`pipe(question=…, context=…)` gives the best span's "answer", "score", "start" and "end".

    It also takes a dict of those two, or a list of such dicts. `top_k` above 1 gives a list of
    spans. With `handle_impossible_answer`, the answer is empty if the model finds none. A long
    context is read in windows that overlap.
    """

    def __call__(self, question: Any = None, context: Any = None, **options: Any) -> Any:
        if context is None:
            return super().__call__(question, **options)
        if isinstance(question, str):
            return super().__call__({"question": question, "context": context}, **options)
        contexts = [context] * len(question) if isinstance(context, str) else context
        pairs = zip(question, contexts, strict=True)
        return super().__call__([{"question": q, "context": c} for q, c in pairs], **options)

    def _sanitize_parameters(self, **options: Any) -> tuple[dict[str, Any], ...]:
        if unknown := options.keys() - _OPTIONS:
            raise MatloomError(
                f"There is no option {min(unknown)}. Choose among {', '.join(sorted(_OPTIONS))}."
            )
        for name in options.keys() & {"top_k", "max_answer_len"}:
            if not (isinstance(options[name], int) and options[name] > 0):
                raise MatloomError(f"{name} must be an integer, 1 or more, not {options[name]!r}.")
        return {}, {}, options

    def preprocess(self, sample: Any) -> Iterator[dict[str, Any]]:
        keys = ("question", "context") if isinstance(sample, Mapping) else ()
        texts: list[Any] = [sample.get(key) for key in keys]
        if not (texts and all(isinstance(text, str) and text.strip() for text in texts)):
            raise MatloomError("Give a question and a context, each a text that is not blank.")
        (question, context), tokenizer = texts, self.tokenizer
        size = min(_WINDOW, tokenizer.model_max_length)
        asked = len(tokenizer(question, add_special_tokens=False)["input_ids"])
        room = size - asked - tokenizer.num_special_tokens_to_add(pair=True)
        if room < 2:
            raise MatloomError(
                f"The question has {asked:,} tokens, and leaves no room for the context among the "
                f"{size} that the model reads. Shorten it."
            )
        # A model that pads on the left, as XLNet does, was trained with the context first.
        place = 1 if tokenizer.padding_side == "right" else 0
        windows = tokenizer(
            *((question, context) if place else (context, question)),
            truncation="only_second" if place else "only_first",
            max_length=size,
            stride=min(_OVERLAP, room // 2),
            return_overflowing_tokens=True,
            return_offsets_mapping=True,
        )
        count = len(windows["input_ids"])
        for n in range(count):
            inputs = {name: [windows[name][n]] for name in tokenizer.model_input_names}
            yield {
                **type(windows)(inputs, tensor_type="pt"),
                "passage": _Passage(
                    context, windows["offset_mapping"][n], windows.sequence_ids(n), place
                ),
                "is_last": n == count - 1,
            }

    def _forward(self, window: dict[str, Any]) -> dict[str, Any]:
        outputs = self.model(**{name: window[name] for name in self.tokenizer.model_input_names})
        logits = {name: outputs[name] for name in ("start_logits", "end_logits")}
        return {**logits, "passage": window["passage"], "is_last": window["is_last"]}

    def postprocess(
        self,
        windows: list[dict[str, Any]],
        top_k: int = 1,
        max_answer_len: int = _LONGEST_ANSWER,
        handle_impossible_answer: bool = False,
    ) -> Any:
        scores: dict[tuple[int, int], float] = {}
        of_no_answer = 1.0
        for window in windows:
            passage = window["passage"]
            starts, ends = (
                passage.shares(window[f"{x}_logits"][0].numpy()) for x in ("start", "end")
            )
            of_no_answer = min(of_no_answer, float(starts[0] * ends[0]))
            for span, score in passage.best_spans(starts, ends, top_k, max_answer_len):
                scores[span] = max(score, scores.get(span, 0.0))
        if handle_impossible_answer or not scores:
            scores[0, 0] = of_no_answer
        context = windows[0]["passage"].context
        answers = [
            {"score": scores[start, end], "start": start, "end": end, "answer": context[start:end]}
            for start, end in sorted(scores, key=lambda span: -scores[span])[:top_k]
        ]
        return answers[0] if top_k == 1 else answers


class _Passage:
    """Which of a window's tokens are of the context, and where in it they lie."""

    def __init__(
        self, context: str, offsets: list[tuple[int, int]], owners: list[int | None], place: int
    ) -> None:
        self.context, self._offsets = context, offsets
        self._tokens = np.flatnonzero([owner == place for owner in owners])
        #: The special token at which a model points when there is no answer.
        self._marker = 0 if place else len(owners) - 1

    def shares(self, logits: NDArray[Any]) -> NDArray[Any]:
        """Return the probabilities of the marker, and then of each token of the context."""
        chosen = logits[[self._marker, *self._tokens]].astype(np.float64)
        weights = np.exp(chosen - chosen.max())
        return np.asarray(weights / weights.sum())

    def best_spans(
        self, starts: NDArray[Any], ends: NDArray[Any], count: int, longest: int
    ) -> Iterator[tuple[tuple[int, int], float]]:
        """Yield each span's first character and the one after its last, with its probability."""
        scores = np.tril(np.triu(np.outer(starts[1:], ends[1:])), longest - 1)
        for index in np.argsort(-scores, axis=None, kind="stable")[:count]:
            first, last = divmod(int(index), len(scores))
            if scores[first, last] > 0:
                start = self._offsets[self._tokens[first]][0]
                end = self._offsets[self._tokens[last]][1]
                # Some tokenizers count the space before a word as a part of it.
                start = end - len(self.context[start:end].lstrip())
                yield (start, end), float(scores[first, last])
