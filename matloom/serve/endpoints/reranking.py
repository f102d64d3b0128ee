"""POST /v1/rerank, as Cohere, Jina and vLLM spell it, and as Text Embeddings Inference does."""

import asyncio
import uuid
from typing import Annotated, Any, ClassVar

import numpy as np
from pydantic import Field
from starlette.responses import Response

from ..bodies import RequestFields
from ..encoders import EncoderJob, EncoderModel
from ..errors import HttpError
from ..jobs import Ticket
from ..responses import json_response
from ..served import RERANKING
from ..service import Service
from .texts import MOST_TEXTS

#: The query is tokenized again with each document, so a small body can be a great deal of text.
_MOST_CHARACTERS = 1 << 23


class _Document(RequestFields):
    text: str


_Documents = Annotated[list[str | _Document], Field(min_length=1, max_length=MOST_TEXTS)] | None
_WHAT = f'a list of 1 to {MOST_TEXTS:,} texts, each a string or {{"text": TEXT}}'


class RerankFields(RequestFields):
    unhonoured: ClassVar = {
        "max_chunks_per_doc": (1,),
        "max_tokens_per_doc": (),
        "rank_fields": (["text"],),
    }

    model: str | None = None
    query: str
    documents: _Documents = Field(None, description=_WHAT)
    top_n: Annotated[int, Field(ge=1)] | None = None
    return_documents: bool = True
    truncate: bool = False
    #: Text Embeddings Inference's spelling, which gets that server's form of answer.
    texts: _Documents = Field(None, description=_WHAT)
    return_text: bool = False
    raw_scores: bool = False


async def rerank(service: Service, ticket: Ticket, fields: RerankFields) -> Response:
    model = service.models.for_use(fields.model, RERANKING, EncoderModel)
    if (fields.documents is None) == (fields.texts is None):
        message = "Give the texts to rank as documents, or else as texts."
        raise HttpError(400, "invalid_value", message, "documents")
    if fields.raw_scores and not model.gives_logits:
        message = "The model applies its own activation to its scores. Leave raw_scores out."
        raise HttpError(400, "unsupported_parameter", message, "raw_scores")
    texts = [x if isinstance(x, str) else x.text for x in fields.documents or fields.texts or []]
    jobs = await asyncio.to_thread(_jobs, model, fields, texts)
    await ticket.run(jobs)
    tokens = sum(job.tokens for job in jobs)
    service.metrics.count_tokens(model.name, tokens)

    scores = np.concatenate([score for job in jobs for score in job.results], dtype=np.float64)
    ranking = np.argsort(-scores, kind="stable")[: fields.top_n].tolist()
    if model.gives_logits and not fields.raw_scores:
        scores = np.exp(-np.logaddexp(0, -scores))  # the sigmoid
    results: list[dict[str, Any]] = []
    if fields.texts:
        for index in ranking:
            text = {"text": texts[index]} if fields.return_text else {}
            results.append({"index": index, "score": float(scores[index]), **text})
        return json_response(results)
    for index in ranking:
        document = {"document": {"text": texts[index]}} if fields.return_documents else {}
        results.append({"index": index, "relevance_score": float(scores[index]), **document})
    usage = {"prompt_tokens": tokens, "total_tokens": tokens}
    name = f"rerank-{uuid.uuid4().hex}"
    return json_response({"id": name, "model": model.name, "results": results, "usage": usage})


def _jobs(model: EncoderModel, fields: RerankFields, texts: list[str]) -> list[EncoderJob]:
    param = "texts" if fields.texts else "documents"
    if len(fields.query) * len(texts) > _MOST_CHARACTERS:
        message = f"query is too long for {len(texts):,} {param}. Shorten it, or send fewer."
        raise HttpError(400, "invalid_value", message, "query")
    model.check_query(fields.query)
    pairs = [(fields.query, text) for text in texts]
    return model.jobs(model.tokenize(pairs, fields.truncate, param), param)
