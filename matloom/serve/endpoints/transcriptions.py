"""POST /v1/audio/transcriptions and /v1/audio/translations."""

import asyncio
import shutil
import tempfile
from collections.abc import AsyncIterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import IO, Annotated, Any, ClassVar, Literal

from pydantic import ConfigDict, Field
from starlette.datastructures import UploadFile
from starlette.responses import PlainTextResponse, Response

from matloom.data import subtitles
from matloom.data.recordings import read_recording
from matloom.data.speech import Speech
from matloom.host.generate.sampling import LENGTH
from matloom.support.errors import MatloomError
from matloom.tasks.generate_options import Options
from matloom.tasks.prompts import Prompt

from ..bodies import RequestFields
from ..errors import HttpError, log
from ..generators import GeneratorJob, GeneratorModel
from ..jobs import Ticket
from ..responses import event_stream, json_response
from ..served import TRANSCRIPTIONS
from ..service import Service

MOST_MINUTES = 30
#: A recording is measured at this rate first, at which even hours of it take little memory.
_MEASURING_RATE = 1000
_WITH_TIMES = ("srt", "vtt", "verbose_json")

#: Finding a long recording's features takes many times their memory, so it is done for one at once.
_reading_thread = ThreadPoolExecutor(1, "recordings")


class TranscriptionFields(RequestFields):
    # A form's values are all strings.
    model_config = ConfigDict(strict=False, arbitrary_types_allowed=True)
    is_form = True
    unhonoured: ClassVar = {
        **dict.fromkeys(["prompt", "include", "keywords", "languages"], ()),
        **dict.fromkeys(["known_speaker_names", "known_speaker_references"], ()),
        "chunking_strategy": ("auto",),
        "timestamp_granularities": (["segment"], "segment"),
    }

    file: UploadFile = Field(description="an uploaded recording, and not a name or a URL")
    model: str | None = None
    language: str | None = None
    response_format: Literal["json", "text", "srt", "vtt", "verbose_json"] = "json"
    temperature: Annotated[float, Field(ge=0)] = 0.0
    stream: bool = False


async def transcriptions(
    service: Service, ticket: Ticket, fields: TranscriptionFields, task: str | None = None
) -> Response:
    model = service.models.for_use(fields.model, TRANSCRIPTIONS, GeneratorModel)
    has_times = fields.response_format in _WITH_TIMES
    if has_times and fields.stream:
        message = "Only the formats json and text can be streamed. Leave stream out."
        raise HttpError(400, "unsupported_parameter", message, "stream")
    speech = model.reader.speech
    # A model for English alone has no token for it.
    is_implied = not speech.languages and str(fields.language).lower() in ("en", "english")
    options = Options(
        temperature=fields.temperature,
        language=None if is_implied else fields.language,
        task=task,
        timestamps=has_times or None,
    )

    await ticket.hold(service.recordings)
    loop = asyncio.get_running_loop()
    seconds, prompts = await loop.run_in_executor(_reading_thread, _read, model, fields.file.file)
    jobs = [GeneratorJob(model, x, options, n, fields.stream) for n, x in enumerate(prompts)]
    if fields.stream:
        return await event_stream(_events(service, ticket, jobs))
    await ticket.run(jobs)
    answer = _answer(service, jobs)
    segments = [segment for job in jobs for segment in job.segments]
    headers = {"X-Finish-Reason": answer["finish_reason"]}
    if fields.response_format == "text":
        return PlainTextResponse(answer["text"] + "\n", headers=headers)
    if write := subtitles.FORMATS.get(f".{fields.response_format}"):
        return PlainTextResponse(write(segments), headers=headers)
    if has_times:
        answer["task"], answer["duration"] = task or "transcribe", seconds
        answer["language"] = _language(speech, jobs[0].opening)
        answer["segments"] = [{"id": n, **each._asdict()} for n, each in enumerate(segments)]
    return json_response(answer | {"usage": {"type": "duration", "seconds": seconds}})


def _read(model: GeneratorModel, upload: IO[bytes]) -> tuple[float, list[Prompt]]:
    """Return a recording's seconds and its prompts. The client's name for the file is not used."""
    with tempfile.TemporaryDirectory(prefix="matloom-") as folder:
        path = Path(folder, "upload.wav")  # Its content, not its suffix, says how it is decoded.
        with path.open("wb") as file:
            shutil.copyfileobj(upload, file)
        try:
            seconds = len(read_recording(path, _MEASURING_RATE)) / _MEASURING_RATE
            if seconds > 60 * MOST_MINUTES:
                raise MatloomError(f"{path} lasts over {MOST_MINUTES} minutes. Split it.")
            return seconds, model.sound_prompts(path)
        except MatloomError as error:
            message = str(error).replace(str(path), "The file")
            raise HttpError(400, "invalid_value", message, "file") from None


async def _events(
    service: Service, ticket: Ticket, jobs: Sequence[GeneratorJob]
) -> AsyncIterator[dict[str, Any]]:
    """Windows that have a job each are sent one after another, to keep their text in order."""
    sent = held = ""
    for job in jobs:
        is_first = True
        async for _, piece in ticket.follow([job]):
            if piece is None or (is_first and piece.isspace()):
                continue
            # As in the whole text, one space joins two windows, and none is at either end.
            text = f" {piece.lstrip()}" if is_first else held + piece
            text = text if sent else text.lstrip()
            delta, is_first = text.rstrip(), False
            sent, held = sent + delta, text[len(delta) :]
            yield {"type": "transcript.text.delta", "delta": delta}
    yield {"type": "transcript.text.done", **_answer(service, jobs)}


def _answer(service: Service, jobs: Sequence[GeneratorJob]) -> dict[str, Any]:
    service.metrics.count_tokens(jobs[0].model, 0, sum(job.tokens for job in jobs))
    text = " ".join(filter(None, (job.text.strip() for job in jobs)))
    is_cut = any(job.stop_reason == LENGTH for job in jobs)
    if is_cut:
        log.warning("warning: a transcript filled the model's decoder, and may lack words.")
    return {"text": text, "finish_reason": "length" if is_cut else "stop"}


def _language(speech: Speech, opening: Sequence[int]) -> str:
    """Return the full name, such as "french", of the language that a text started with."""
    names = (name for name, token in speech.languages.items() if token in opening)
    return max(names, key=len, default="english")
