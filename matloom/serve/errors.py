"""Failures as a client sees them: an HTTP status, and OpenAI's error object."""

import logging
from typing import Any

from starlette.exceptions import HTTPException

from matloom.support.errors import MatloomError, RangeError

log = logging.getLogger("matloom.serve")

_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}


class HttpError(MatloomError):
    """`code` is for programs to tell errors apart, and `param` names the field at fault."""

    def __init__(self, status: int, code: str, message: str, param: str | None = None) -> None:
        super().__init__(message)
        self.status, self.code, self.param = status, code, param

    @property
    def body(self) -> dict[str, Any]:
        usual = "server_error" if self.status >= 500 else "invalid_request_error"
        kind = _TYPES.get(self.status, usual)
        error = {"message": str(self), "type": kind, "param": self.param, "code": self.code}
        return {"error": error}

    @property
    def headers(self) -> dict[str, str]:
        if self.status == 401:
            return {"WWW-Authenticate": "Bearer"}
        return {"Retry-After": "1"} if self.status in (429, 503) else {}


def as_http_error(error: Exception) -> HttpError:
    """A fault of the server's own is logged, and its details stay out of the answer."""
    if isinstance(error, HttpError):
        return error
    if isinstance(error, RangeError):
        return HttpError(422, "out_of_range", str(error))
    if isinstance(error, MatloomError):
        return HttpError(400, "invalid_value", str(error))
    if isinstance(error, HTTPException):  # from the parser of forms
        return HttpError(error.status_code, "invalid_body", error.detail)
    log.error("internal error; please report it, with this traceback.", exc_info=error)
    return HttpError(500, "internal_error", "The server failed. Its log has the cause.")


def too_long(message: str, param: str) -> HttpError:
    return HttpError(400, "context_length_exceeded", message, param)
