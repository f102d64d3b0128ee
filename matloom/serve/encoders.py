"""Models that read each text once: they give it an embedding, or score it against a query."""

from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from matloom.data.description import Description
from matloom.data.text import Sample
from matloom.host.driver import Net
from matloom.host.ranges.measuring import Wrong
from matloom.spec.model.bundle import Bundle
from matloom.spec.model.graph import named_outputs
from matloom.spec.model.walk import alive
from matloom.support.errors import MatloomError, RangeError

from .errors import HttpError, too_long
from .jobs import BoardJob
from .served import EMBEDDINGS, RERANKING, Batcher, ServedModel, refuse_far_too_long

#: A text's ids, token types and mask, as `Tokenizer.rows` gives them.
Tokens = NDArray[np.int32]

#: The output with a vector for each token. With no better one, an embedding is its mean.
_TOKEN_VECTORS = "last_hidden_state"
_EMBEDDING_OUTPUTS = ("sentence_embedding", "text_embeds", _TOKEN_VECTORS)
#: A cross-encoder's "scores" have its own activation applied.
_SCORE_OUTPUTS = ("scores", "logits")

#: A job has at most the rows that share one pass over the weights on the default core, or else one
#: text. A step has four times that, so that the driver can sort texts by length.
_JOB_TOKENS, _STEP_TOKENS = 256, 1024


def encoder_output(bundle: Bundle, description: Description) -> str | None:
    """Return the output that holds a text's embedding or a pair's score, if there is one."""
    tokenizer = description.tokenizer
    if tokenizer is None or not tokenizer.reads_text:
        return None
    names = [name for name, _ in named_outputs(bundle.graph.outputs)]
    if description.labels:
        is_scorer = len(description.labels) == 1 and description.task == "text-classification"
        wanted: Sequence[str] = _SCORE_OUTPUTS if is_scorer else ()
    else:
        wanted = _EMBEDDING_OUTPUTS if description.task else _EMBEDDING_OUTPUTS[:-1]
    return next((name for name in wanted if name in names), None)


class EncoderJob(BoardJob):
    """Some texts of a request, from the place `first` on in its field `param`."""

    def __init__(self, model: str, param: str, first: int) -> None:
        super().__init__(model)
        self.param, self.first = param, first
        self.texts: list[Tokens] = []
        self.tokens = 0
        #: A vector for each text, once the job is finished.
        self.results: list[NDArray[np.float32]] = []


class EncoderModel(ServedModel):
    def __init__(self, name: str, bundle: Bundle, description: Description, output: str) -> None:
        super().__init__(name, _with_only(bundle, output))
        assert description.tokenizer
        self.tokenizer, self.output = description.tokenizer, output
        self.uses = (RERANKING if output in _SCORE_OUTPUTS else EMBEDDINGS,)

    @property
    def gives_logits(self) -> bool:
        """Whether a score has had no activation."""
        return self.output == "logits"

    def batcher(self, net: Net, may_shrink: bool) -> "EncoderBatcher":
        return EncoderBatcher(self, net)

    def tokenize(self, samples: Sequence[Sample], truncate: bool, param: str) -> list[Tokens]:
        if self.tokenizer.max_length and not truncate:
            for place, sample in enumerate(samples):
                text = sample if isinstance(sample, str) else "".join(sample)
                refuse_far_too_long(text, self.tokenizer.max_length, f"{param}[{place}]")
        return self.tokenizer.rows(samples, cut=truncate)

    def check_query(self, query: str) -> None:
        """To cut a pair, the tokenizer joins each piece of one text to each piece of the other.

        So only documents may be of any length.
        """
        if limit := self.tokenizer.max_length:
            refuse_far_too_long(query, limit, "query")
            if (length := len(self.tokenizer.ids(query))) > limit:
                message = f"query has {length:,} tokens, and the model takes {limit:,}. Shorten it."
                raise too_long(message, "query")

    def from_ids(self, texts: Sequence[list[int]], truncate: bool, param: str) -> list[Tokens]:
        """Take ids only if they show the model's own tokenizer. Clients often use OpenAI's."""
        marks = self.tokenizer.ids("")
        if len(marks) < 2 or any([ids[0], ids[-1]] != [marks[0], marks[-1]] for ids in texts):
            raise HttpError(
                400,
                "invalid_value",
                f"{param} has token ids that lack this model's special tokens at their ends, so "
                "they may be another tokenizer's. Send text. In LangChain, that takes "
                "check_embedding_ctx_length=False.",
                param,
            )
        kept = map(self._cut, texts) if truncate else texts
        return [np.array([ids, [0] * len(ids), [1] * len(ids)], np.int32) for ids in kept]

    def _cut(self, ids: list[int]) -> list[int]:
        """As the tokenizer does, keep the special token at each end."""
        excess = len(ids) - (self.tokenizer.max_length or len(ids))
        if excess <= 0:
            return ids
        if self.tokenizer.cut_side == "left":
            return [ids[0], *ids[1 + excess :]]
        return [*ids[: -1 - excess], ids[-1]]

    def jobs(self, texts: Sequence[Tokens], param: str) -> list[EncoderJob]:
        jobs: list[EncoderJob] = []
        for place, text in enumerate(texts):
            length = text.shape[1]
            self._check_length(length, f"{param}[{place}]")
            if not jobs or jobs[-1].tokens + length > _JOB_TOKENS:
                jobs.append(EncoderJob(self.name, param, place))
            jobs[-1].texts.append(text)
            jobs[-1].tokens += length
        return jobs

    def _check_length(self, length: int, param: str) -> None:
        if length == 0:
            raise HttpError(400, "invalid_value", f"{param} is empty. Give it a text.", param)
        if length > (self.tokenizer.max_length or length):
            raise too_long(
                f"{param} has {length:,} tokens, and the model takes {self.tokenizer.max_length:,}"
                '. Shorten it, split it, or send "truncate": true to have it cut.',
                param,
            )


class _JobText(NamedTuple):
    job: EncoderJob
    #: Its place in the request's field.
    place: int
    tokens: Tokens


class EncoderBatcher(Batcher[EncoderJob]):
    """A step computes the texts of all jobs together, and finishes them."""

    def __init__(self, model: EncoderModel, net: Net) -> None:
        super().__init__()
        self._model, self._net = model, net

    def has_room_for(self, job: EncoderJob) -> bool:
        return sum(each.tokens for each in (*self.jobs, job)) <= _STEP_TOKENS

    def step(self) -> None:
        results: dict[EncoderJob, dict[int, NDArray[np.float32]]] = defaultdict(dict)
        wrong: dict[EncoderJob, list[Wrong]] = defaultdict(list)
        for texts in self._calls():
            outputs, found = self._net.measured(
                self._model.tokenizer.pad([x.tokens for x in texts])
            )
            for text, output in zip(texts, outputs[self._model.output], strict=True):
                results[text.job][text.place] = self._result(output, text.tokens.shape[1])
            for each in found:
                text = texts[each.sample]
                wrong[text.job].append(each._replace(sample=text.place))
        for job in list(self.jobs):
            job.results = [result for _, result in sorted(results[job].items())]
            self._finish(job, wrong[job])
            self.remove(job)

    def _calls(self) -> Iterator[list[_JobText]]:
        """Group the texts, as far as export proved that neighbours and padding change nothing."""
        graph = self._net.bundle.graph
        calls: dict[Hashable, list[_JobText]] = defaultdict(list)
        for job in self.jobs:
            for place, tokens in enumerate(job.texts, job.first):
                length = tokens.shape[1]
                key: Hashable = length
                if graph.output_batch_axes is None:
                    key = job, place
                elif graph.masking and length <= graph.masking.longest:
                    key = "any length"
                calls[key].append(_JobText(job, place, tokens))
        yield from calls.values()

    def _result(self, output: NDArray[np.float32], length: int) -> NDArray[np.float32]:
        if self._model.output == _TOKEN_VECTORS:
            return np.asarray(output[:length].mean(axis=0, dtype=np.float64), np.float32)
        return np.ravel(output).astype(np.float32)

    def _finish(self, job: EncoderJob, wrong: list[Wrong]) -> None:
        try:
            self._net.report(wrong, None, lambda place: f"{job.param}[{place}]")
        except RangeError as error:
            job.fail(error)
        else:
            job.finish()


def _with_only(bundle: Bundle, output: str) -> Bundle:
    """Drop the other outputs. A vector for each token can take the link longer than the model."""
    graph = bundle.graph
    outputs = dict(named_outputs(graph.outputs))
    place, result = list(outputs).index(output), outputs[output]
    batch_axes, masking = graph.output_batch_axes, graph.masking
    if batch_axes and batch_axes[place] != 0:
        raise MatloomError(f"The output {output} does not have its samples along its first axis.")
    pruned = replace(
        graph,
        nodes=tuple(alive(graph.nodes, [result.name])),
        outputs={output: result},
        output_batch_axes=batch_axes and (0,),
        masking=masking and replace(masking, output_axes=(masking.output_axes[place],)),
        layers=(),
    )
    return replace(bundle, graph=pruned)
