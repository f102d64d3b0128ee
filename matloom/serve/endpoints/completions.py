"""POST /v1/completions and /v1/chat/completions."""

import asyncio
import time
import uuid
from collections.abc import AsyncIterator, Sequence
from dataclasses import replace
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field
from starlette.responses import Response

from matloom.host.generate.sampling import LENGTH
from matloom.tasks.generate_options import Options
from matloom.tasks.prompts import Prompt

from ..bodies import RequestFields
from ..generators import GeneratorJob, GeneratorModel
from ..jobs import Ticket
from ..responses import event_stream, json_response
from ..served import CHAT, COMPLETIONS
from ..service import Service
from .texts import Texts, each_text

#: The texts that one request may ask for: its prompts times `n`.
_MOST_CHOICES = 128
#: OpenAI's default for a plain completion. A chat goes on until the context is full.
_COMPLETION_TOKENS = 16

_Count = Annotated[int, Field(ge=1)]
_Stop = Annotated[str, Field(min_length=1, max_length=256)]
_PENALTIES = {"frequency_penalty": (0,), "presence_penalty": (0,), "logit_bias": ({},)}


class _StreamOptions(RequestFields):
    ignored = ("include_obfuscation",)

    include_usage: bool = False


class _SamplingFields(RequestFields):
    model: str | None = None
    n: Annotated[int, Field(ge=1, le=_MOST_CHOICES)] = 1
    temperature: Annotated[float, Field(ge=0)] = 0.0
    top_p: Annotated[float, Field(ge=0, le=1)] | None = None
    seed: int | None = None
    stop: _Stop | Annotated[list[_Stop], Field(max_length=16)] = Field(
        [], description="a string of 1 to 256 characters, or a list of up to 16 such strings"
    )
    stream: bool = False
    stream_options: _StreamOptions = _StreamOptions()
    #: Not of OpenAI, but other servers have them.
    top_k: _Count | None = None
    repetition_penalty: Annotated[float, Field(ge=0.01, le=100)] | None = None

    def jobs(self, model: GeneratorModel, prompts: Sequence[Prompt]) -> list[GeneratorJob]:
        """Return `n` jobs for each prompt. Their seeds count up from the request's."""
        options = Options(
            temperature=0.0 if self.top_p == 0 else self.temperature,
            top_k=self.top_k,
            top_p=self.top_p or None,
            repetition_penalty=self.repetition_penalty,
            stop=self.stop or None,
        )
        jobs: list[GeneratorJob] = []
        for prompt in prompts:
            for choice in range(self.n):
                seed = None if self.seed is None else (self.seed + choice) % (1 << 64)
                own = replace(options, seed=seed)
                jobs.append(GeneratorJob(model, prompt, own, len(jobs), self.stream))
        return jobs


class CompletionFields(_SamplingFields):
    unhonoured: ClassVar = _PENALTIES | {
        "best_of": (1,),
        "echo": (False,),
        "logprobs": (),
        "suffix": ("",),
    }

    prompt: Texts
    max_tokens: Annotated[int, Field(ge=0)] = _COMPLETION_TOKENS


class _Message(RequestFields):
    unhonoured: ClassVar = {"tool_calls": ([],), "function_call": (), "audio": (), "refusal": ("",)}
    ignored = ("annotations",)

    role: Literal["system", "developer", "user", "assistant"]
    #: `checked_message` checks it.
    content: Any
    name: str | None = None

    def for_template(self) -> dict[str, Any]:
        role = "system" if self.role == "developer" else self.role
        return self.model_dump(exclude_none=True) | {"role": role}


class ChatFields(_SamplingFields):
    unhonoured: ClassVar = _PENALTIES | {
        **dict.fromkeys(["audio", "moderation", "web_search_options"], ()),
        **dict.fromkeys(["tools", "functions"], ([],)),
        **dict.fromkeys(["tool_choice", "function_call"], ("none", "auto")),
        "logprobs": (False,),
        "top_logprobs": (0,),
        "modalities": (["text"],),
        "reasoning_effort": ("none",),
        "response_format": ({"type": "text"},),
        "store": (False,),
        "verbosity": ("medium",),
    }
    ignored = (
        *("user", "metadata", "safety_identifier", "service_tier", "parallel_tool_calls"),
        *("prediction", "prompt_cache_key", "prompt_cache_options", "prompt_cache_retention"),
    )

    messages: Annotated[list[_Message], Field(min_length=1, fail_fast=True)]
    max_completion_tokens: _Count | None = None
    max_tokens: _Count | None = None


async def completions(service: Service, ticket: Ticket, fields: CompletionFields) -> Response:
    model = service.models.for_use(fields.model, COMPLETIONS, GeneratorModel)

    def jobs() -> list[GeneratorJob]:
        texts = each_text(fields.prompt, _MOST_CHOICES // fields.n, "prompt")
        return fields.jobs(model, [model.plain_prompt(text, fields.max_tokens) for text in texts])

    return await _Completion(service, ticket, fields, await asyncio.to_thread(jobs)).response()


async def chat(service: Service, ticket: Ticket, fields: ChatFields) -> Response:
    model = service.models.for_use(fields.model, CHAT, GeneratorModel)

    def jobs() -> list[GeneratorJob]:
        messages = [message.for_template() for message in fields.messages]
        most = fields.max_completion_tokens or fields.max_tokens
        return fields.jobs(model, [model.chat_prompt(messages, most)])

    return await _ChatCompletion(service, ticket, fields, await asyncio.to_thread(jobs)).response()


class _Completion:
    """Runs a request's jobs, and gives each as one of the answer's choices."""

    id_prefix, whole_object, chunk_object = "cmpl", "text_completion", "text_completion"

    def __init__(
        self, service: Service, ticket: Ticket, fields: _SamplingFields, jobs: list[GeneratorJob]
    ) -> None:
        self._service, self._ticket, self._fields, self._jobs = service, ticket, fields, jobs
        name = f"{self.id_prefix}-{uuid.uuid4().hex}"
        self._heading = {"id": name, "created": int(time.time()), "model": jobs[0].model}

    def whole(self, text: str) -> dict[str, Any]:
        return {"text": text}

    def part(self, piece: str | None, is_first: bool) -> dict[str, Any]:
        return {"text": piece or ""}

    async def response(self) -> Response:
        if self._fields.stream:
            return await event_stream(self._chunks())
        await self._ticket.run(self._jobs)
        choices = [_choice(job, self.whole(job.text), is_last=True) for job in self._jobs]
        answer = {"object": self.whole_object, "choices": choices, "usage": self._count_usage()}
        return json_response(self._heading | answer)

    async def _chunks(self) -> AsyncIterator[dict[str, Any]]:
        wants_usage = self._fields.stream_options.include_usage
        heading = self._heading | {"object": self.chunk_object}
        heading |= {"usage": None} if wants_usage else {}
        begun: set[int] = set()
        async for index, piece in self._ticket.follow(self._jobs):
            content = self.part(piece, is_first=index not in begun)
            begun.add(index)
            yield heading | {"choices": [_choice(self._jobs[index], content, piece is None)]}
        usage = self._count_usage()
        if wants_usage:
            yield heading | {"choices": [], "usage": usage}

    def _count_usage(self) -> dict[str, int]:
        """A prompt counts once, however many choices it has."""
        prompts = [job.prompt for job in self._jobs[:: self._fields.n]]
        read = sum(len(x.ids) or next(iter(x.source.values())).size for x in prompts)
        written = sum(job.tokens for job in self._jobs)
        self._service.metrics.count_tokens(self._jobs[0].model, read, written)
        return {"prompt_tokens": read, "completion_tokens": written, "total_tokens": read + written}


class _ChatCompletion(_Completion):
    id_prefix, whole_object, chunk_object = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def whole(self, text: str) -> dict[str, Any]:
        return {"message": {"role": "assistant", "content": text, "refusal": None}}

    def part(self, piece: str | None, is_first: bool) -> dict[str, Any]:
        if is_first:
            return {"delta": {"role": "assistant", "content": piece or ""}}
        return {"delta": {} if piece is None else {"content": piece}}


def _choice(job: GeneratorJob, content: dict[str, Any], is_last: bool) -> dict[str, Any]:
    reason = "length" if job.stop_reason == LENGTH else "stop"
    ending = {"logprobs": None, "finish_reason": reason if is_last else None}
    return {"index": job.index, **content, **ending}
