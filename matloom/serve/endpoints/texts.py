"""The field that embeddings and completions share: one text or several, as strings or as ids."""

from typing import Annotated, Any

from pydantic import Field

from ..errors import HttpError

#: In one request to an encoder, as at OpenAI.
MOST_TEXTS = 2048

# Without `fail_fast`, a long list of the wrong kind would make an error for each item.
_NOT_EMPTY = Field(min_length=1, fail_fast=True)
_Ids = Annotated[list[Annotated[int, Field(ge=0, lt=1 << 31)]], _NOT_EMPTY]

Texts = Annotated[
    str | Annotated[list[str], _NOT_EMPTY] | _Ids | Annotated[list[_Ids], _NOT_EMPTY],
    Field(description="a text, a list of token ids, or a list of either kind that is not empty"),
]


def each_text(given: Texts, most: int, param: str) -> list[Any]:
    """Return a list of strings, or of lists of ids."""
    texts: list[Any] = [given] if isinstance(given, str) or isinstance(given[0], int) else given
    if len(texts) > most:
        message = f"{param} has {len(texts):,} texts, and the limit is {most:,}. Split the request."
        raise HttpError(400, "invalid_value", message, param)
    return texts
