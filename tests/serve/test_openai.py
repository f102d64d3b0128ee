"""The `openai` package against the server. It checks every answer against its own types."""

import numpy as np
import openai
import pytest

import matloom
from tests.serve.references import Alone, said
from tests.serve.servers import serving

TEXTS = ["a b c", "z", "q r s t u v w x y z a b c d e"]


@pytest.fixture
def api(client):
    options = {"max_retries": 0, "_strict_response_validation": True}
    with openai.OpenAI(base_url=client.url, api_key="none", **options) as api:
        yield api


def test_models_are_listed_and_never_fetched(api, encoder_file):
    assert [model.id for model in api.models.list()] == ["encoder", "chatter"]
    assert api.models.retrieve("chatter").owned_by == "matloom"
    for name in (str(encoder_file), f"hf:{encoder_file.with_suffix('')}"):
        with pytest.raises(openai.NotFoundError, match="This server has encoder, chatter"):
            api.embeddings.create(model=name, input="a")


def test_embeddings_are_those_of_each_text_alone(api, alone):
    wanted = [alone.embedding(text) for text in TEXTS]
    answer = api.embeddings.create(model="encoder", input=TEXTS * 12, encoding_format="float")
    assert [each.embedding for each in answer.data] == wanted * 12
    assert [each.index for each in answer.data] == list(range(36))
    assert answer.usage.prompt_tokens == 12 * (5 + 3 + 17)
    # By default the package asks for base64, which its own types do not allow.
    api._strict_response_validation = False
    assert api.embeddings.create(model="encoder", input="z").data[0].embedding == wanted[1]


def test_ids_are_embedded_only_if_they_are_the_models_own(api, alone):
    ids, options = alone.tokenizers["encoder"].ids("a b c"), {"encoding_format": "float"}
    answer = api.embeddings.create(model="encoder", input=[ids], **options)
    assert answer.data[0].embedding == alone.embedding("a b c")
    with pytest.raises(openai.BadRequestError, match="another tokenizer"):
        api.embeddings.create(model="encoder", input=ids[1:-1])


def test_a_long_text_is_cut_only_on_request(api, alone):
    request = {"model": "encoder", "input": ["a", "b " * 40], "encoding_format": "float"}
    with pytest.raises(openai.BadRequestError, match=r"input\[1\] has 42 tokens") as caught:
        api.embeddings.create(**request)
    assert caught.value.code == "context_length_exceeded"
    answer = api.embeddings.create(**request, extra_body={"truncate": True})
    assert answer.data[1].embedding == alone.embedding("b " * 30)
    request["input"] = alone.tokenizers["encoder"].ids("b " * 30 + "c " * 9)
    answer = api.embeddings.create(**request, extra_body={"truncate": True})
    assert answer.data[0].embedding == alone.embedding("b " * 30)


def test_a_chat_is_that_of_generate_whole_and_streamed(api, alone):
    parts = [{"type": "text", "text": "a "}, {"type": "text", "text": "b"}]
    messages = [{"role": "developer", "content": "z"}, *said(parts)]
    wanted = alone.text([{"role": "system", "content": "z"}, *said("a b")], 6)
    request = {"model": "chatter", "messages": messages, "max_completion_tokens": 6}
    whole = api.chat.completions.create(**request, presence_penalty=0, user="x", stop=None)
    assert (whole.choices[0].message.content, whole.choices[0].finish_reason) == (wanted, "length")
    assert (whole.usage.prompt_tokens, whole.usage.completion_tokens) == (12, 6)

    stream = api.chat.completions.create(
        **request, stream=True, stream_options={"include_usage": True}
    )
    *chunks, last = stream
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == wanted != ""
    assert [chunk.choices[0].delta.role for chunk in chunks[:2]] == ["assistant", None]
    assert [chunk.choices[0].finish_reason for chunk in chunks[-2:]] == [None, "length"]
    assert (last.choices, last.usage) == ([], whole.usage)

    # The package's own message goes back as the next turn's history.
    history = [*messages, whole.choices[0].message, *said("c")]
    assert api.chat.completions.create(**request | {"messages": history}).choices


def test_completions_have_a_choice_for_each_prompt_and_seed(api, alone):
    sampling = {"temperature": 2.0, "top_p": 0.9}
    answer = api.completions.create(
        model="chatter", prompt=TEXTS[:2], n=2, seed=7, max_tokens=5, **sampling
    )
    wanted = [alone.text(text, 5, seed=seed, **sampling) for text in TEXTS[:2] for seed in (7, 8)]
    assert [choice.text for choice in answer.choices] == wanted
    assert len(set(wanted)) == 4
    assert (answer.usage.prompt_tokens, answer.usage.completion_tokens) == (8, 20)

    stop = wanted[0].split()[2]
    ids = alone.tokenizers["chatter"].ids(TEXTS[0])
    api._strict_response_validation = False  # Its type has no place for an unfinished choice.
    chunks = list(
        api.completions.create(
            model="chatter", prompt=ids, seed=7, stop=[stop], stream=True, **sampling
        )
    )
    assert "".join(chunk.choices[0].text for chunk in chunks) == wanted[0].partition(stop)[0]
    assert chunks[-1].choices[0].finish_reason == "stop"


CHAT = {"model": "chatter", "messages": said("a")}
PICTURE = [{"type": "image_url", "image_url": {"url": "file:///picture.png"}}]


@pytest.mark.parametrize(
    ("path", "body", "code", "words"),
    [
        ("chat/completions", CHAT | {"logprobs": True}, "unsupported_parameter", "logprobs"),
        ("chat/completions", CHAT | {"tools": [{}]}, "unsupported_parameter", "tools"),
        ("chat/completions", CHAT | {"max_token": 3}, "unknown_parameter", "max_token"),
        ("chat/completions", CHAT | {"temperature": "hot"}, "invalid_value", "temperature"),
        ("chat/completions", CHAT | {"stop": [""]}, "invalid_value", "stop must be"),
        ("chat/completions", CHAT | {"max_tokens": 59}, "context_length_exceeded", "at most 58"),
        ("chat/completions", CHAT | {"model": "encoder"}, "model_not_supported", "has chatter"),
        ("chat/completions", {"messages": said(PICTURE)}, "invalid_value", "reads only text"),
        ("chat/completions", {"messages": [{}]}, "missing_required_parameter", "messages[0].role"),
        ("completions", {"prompt": "a", "logprobs": 0}, "unsupported_parameter", "logprobs"),
        ("completions", {"prompt": [5, 999], "stream": True}, "invalid_value", "999"),
        ("completions", {"prompt": "a " * 9999}, "context_length_exceeded", "characters"),
        ("embeddings", {"input": []}, "invalid_value", "input must be a text"),
        ("embeddings", {"input": ["a"] * 2049}, "invalid_value", "limit is 2,048"),
        ("embeddings", {"input": "a", "dimensions": 8}, "unsupported_parameter", "have 16"),
        ("embeddings", {}, "missing_required_parameter", "input"),
        ("embeddings", b"[]", "invalid_body", "JSON object"),
        ("embeddings", b'{"input": "\\ud800"}', "invalid_body", "not JSON"),
        ("embeddings", b"[" * 9999, "invalid_body", "not JSON"),
        ("rerank", {"query": "a", "documents": ["b"]}, "missing_required_parameter", "no model"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_request_is_explained(client, path, body, code, words):
    reply = client.ask(f"/v1/{path}", body)
    assert reply.problem == (400, code)
    assert words in reply.message
    openai.types.ErrorObject.model_validate(reply.json["error"])


def test_a_wrong_path_or_method_is_explained(client):
    assert client.ask("/v1/responses", {}).problem == (404, "unknown_url")
    assert client.ask("/v1/embeddings").problem == (405, "invalid_method")
    assert client.ask("/v1/audio/transcriptions", {"file": "a.wav"}).status == 415


@pytest.mark.slow
def test_reranking_in_both_spellings(ranker_file):
    bundles = {"ranker": matloom.load(ranker_file)}
    alone = Alone(bundles)
    logits = np.array([alone.outputs("ranker", ("a b", x))["logits"].item() for x in TEXTS])
    order, scores = np.argsort(-logits).tolist(), 1 / (1 + np.exp(-logits))
    with serving(bundles) as client:
        documents = [{"text": TEXTS[0]}, *TEXTS[1:]]
        ours = client.ask("/v1/rerank", {"query": "a b", "documents": documents, "top_n": 2}).json
        raw = client.ask("/rerank", {"query": "a b", "texts": TEXTS, "raw_scores": True}).json
        long = {"query": "a " * 40, "documents": ["b"], "truncate": True}
        assert "query has 42 tokens" in client.ask("/v2/rerank", long).message
    assert ours["results"] == [
        {"index": n, "relevance_score": pytest.approx(scores[n]), "document": {"text": TEXTS[n]}}
        for n in order[:2]
    ]
    assert raw == [{"index": n, "score": logits[n]} for n in order]


@pytest.mark.slow
def test_langchain(client, alone):
    from langchain_openai import ChatOpenAI, OpenAIEmbeddings

    server = {"base_url": client.url, "api_key": "none"}
    # Without this setting, it would send the ids of OpenAI's own tokenizer.
    embeddings = OpenAIEmbeddings(model="encoder", check_embedding_ctx_length=False, **server)
    assert embeddings.embed_documents(TEXTS) == [alone.embedding(text) for text in TEXTS]
    model, wanted = ChatOpenAI(model="chatter", max_tokens=6, **server), alone.text(said("a b"), 6)
    assert model.invoke("a b").content == wanted
    assert "".join(chunk.content for chunk in model.stream("a b")) == wanted
    answers = model.batch(TEXTS)
    assert [each.content for each in answers] == [alone.text(said(text), 6) for text in TEXTS]
