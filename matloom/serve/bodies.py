"""Reading a request's body, within limits of size and time, into checked fields."""

import asyncio
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager
from typing import Any, ClassVar, Self

import pydantic
import pydantic_core
from starlette.requests import Request
from starlette.types import Message, Receive, Scope

from matloom.data.limits import MIB

from .errors import HttpError

#: OpenAI takes uploads of up to 25 MB.
MOST_JSON_BYTES, MOST_FORM_BYTES = 4 * MIB, 32 * MIB
#: For the whole body to arrive.
MOST_BODY_SECONDS = 60
_MOST_FORM_FIELDS, _MOST_FIELD_BYTES = 32, 1 << 16


class RequestFields(pydantic.BaseModel):
    """The fields of a JSON object. None of them is ever dropped if it would change the answer.

    A field that is null counts as left out. A field's `description` says what it must be.
    """

    model_config = pydantic.ConfigDict(extra="forbid", strict=True, allow_inf_nan=False)

    #: OpenAI's fields that are not honoured, each with the values that ask for nothing.
    unhonoured: ClassVar[Mapping[str, tuple[Any, ...]]] = {}
    #: Those that have no bearing on the answer.
    ignored: ClassVar[tuple[str, ...]] = ("user",)
    #: Whether they come as a multipart form instead.
    is_form: ClassVar[bool] = False

    @pydantic.model_validator(mode="before")
    @classmethod
    def _without_idle_fields(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        fields = {name: value for name, value in given.items() if value is not None}
        for name, idle_values in cls.unhonoured.items():
            if name in fields and fields.pop(name) not in idle_values:
                message = f"This server does not honour {name} with this value. Leave it out."
                raise HttpError(400, "unsupported_parameter", message, name)
        return {name: value for name, value in fields.items() if name not in cls.ignored}

    @classmethod
    def checked(cls, given: Any) -> Self:
        try:
            return cls.model_validate(given)
        except pydantic.ValidationError as error:
            raise cls._refusal(error.errors()[0]) from None

    @classmethod
    def _refusal(cls, error: pydantic_core.ErrorDetails) -> HttpError:
        if not error["loc"]:
            return HttpError(400, "invalid_body", "The body must be a JSON object.")
        name, *inner = error["loc"]
        field = cls.model_fields.get(str(name))
        if field and field.description and (inner or error["type"] != "missing"):
            return HttpError(
                400, "invalid_value", f"{name} must be {field.description}.", str(name)
            )
        param = str(name) + "".join(f"[{x}]" if isinstance(x, int) else f".{x}" for x in inner)
        param = param[:80]
        if error["type"] == "missing":
            return HttpError(400, "missing_required_parameter", f"{param} is missing.", param)
        if error["type"] == "extra_forbidden":
            message = f"This server does not know the field {param}. Leave it out."
            return HttpError(400, "unknown_parameter", message, param)
        return HttpError(400, "invalid_value", f"{param} is not valid. {error['msg']}.", param)


@asynccontextmanager
async def fields_of(
    scope: Scope, receive: Receive, kind: type[RequestFields]
) -> AsyncIterator[RequestFields]:
    """Read a request. An uploaded file stays open until the block ends."""
    most_bytes = MOST_FORM_BYTES if kind.is_form else MOST_JSON_BYTES
    request = Request(scope, _bounded(receive, most_bytes))
    if int(request.headers.get("content-length", 0)) > most_bytes:
        raise _too_large(most_bytes)
    try:
        yield kind.checked(await (_form(request) if kind.is_form else _json(request)))
    finally:
        await request.close()


def _bounded(receive: Receive, most_bytes: int) -> Receive:
    deadline, size = asyncio.get_running_loop().time() + MOST_BODY_SECONDS, 0

    async def receive_within_limits() -> Message:
        nonlocal size
        try:
            async with asyncio.timeout_at(deadline):
                message = await receive()
        except TimeoutError:
            cause = f"The body did not arrive within {MOST_BODY_SECONDS} seconds. Send it again."
            raise HttpError(408, "request_timeout", cause) from None
        size += len(message.get("body", b""))
        if size > most_bytes:
            raise _too_large(most_bytes)
        return message

    return receive_within_limits


def _too_large(most_bytes: int) -> HttpError:
    message = f"The body is over the limit of {most_bytes // MIB} MiB. Send it in smaller parts."
    return HttpError(413, "request_too_large", message)


async def _json(request: Request) -> Any:
    body = await request.body()
    try:
        return pydantic_core.from_json(body.decode("utf-8-sig"), cache_strings=False)
    except ValueError as error:
        raise HttpError(400, "invalid_body", f"The body is not JSON in UTF-8: {error}.") from None


async def _form(request: Request) -> dict[str, Any]:
    if not request.headers.get("content-type", "").lower().startswith("multipart/form-data"):
        message = "The body must be multipart/form-data, with the recording itself in `file`."
        raise HttpError(415, "invalid_body", message)
    form = await request.form(
        max_files=1, max_fields=_MOST_FORM_FIELDS, max_part_size=_MOST_FIELD_BYTES
    )
    # A list is sent as several fields named NAME[].
    lists = {name[:-2]: form.getlist(name) for name in form if name.endswith("[]")}
    return {name: x for name, x in form.items() if x != "" and not name.endswith("[]")} | lists
