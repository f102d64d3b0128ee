"""POST /v1/embeddings."""

import asyncio
import base64
from typing import Annotated, Any, Literal

import numpy as np
from numpy.typing import NDArray
from pydantic import Field
from starlette.responses import Response

from ..bodies import RequestFields
from ..encoders import EncoderJob, EncoderModel
from ..errors import HttpError
from ..jobs import Ticket
from ..responses import json_response
from ..served import EMBEDDINGS
from ..service import Service
from .texts import MOST_TEXTS, Texts, each_text


class EmbeddingFields(RequestFields):
    model: str | None = None
    input: Texts
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: Annotated[int, Field(ge=1)] | None = None
    #: Not of OpenAI: whether a text that is too long is cut, and not refused.
    truncate: bool = False


async def embeddings(service: Service, ticket: Ticket, fields: EmbeddingFields) -> Response:
    model = service.models.for_use(fields.model, EMBEDDINGS, EncoderModel)
    jobs = await asyncio.to_thread(_jobs, model, fields)
    await ticket.run(jobs)
    vectors = [vector for job in jobs for vector in job.results]
    if fields.dimensions not in (None, len(vectors[0])):
        message = f"The model's embeddings have {len(vectors[0]):,} dimensions. Leave that out."
        raise HttpError(400, "unsupported_parameter", message, "dimensions")

    data = [
        {"object": "embedding", "index": index, "embedding": _encoded(x, fields.encoding_format)}
        for index, x in enumerate(vectors)
    ]
    tokens = sum(job.tokens for job in jobs)
    service.metrics.count_tokens(model.name, tokens)
    usage = {"prompt_tokens": tokens, "total_tokens": tokens}
    return json_response({"object": "list", "model": model.name, "data": data, "usage": usage})


def _jobs(model: EncoderModel, fields: EmbeddingFields) -> list[EncoderJob]:
    texts = each_text(fields.input, MOST_TEXTS, "input")
    if isinstance(texts[0], str):
        return model.jobs(model.tokenize(texts, fields.truncate, "input"), "input")
    return model.jobs(model.from_ids(texts, fields.truncate, "input"), "input")


def _encoded(vector: NDArray[np.float32], encoding: str) -> Any:
    if encoding == "base64":
        return base64.b64encode(vector.astype("<f4").tobytes()).decode()
    return vector.tolist()
