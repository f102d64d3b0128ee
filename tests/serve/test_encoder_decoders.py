"""Transcriptions and translations, through the `openai` package."""

import io

import numpy as np
import openai
import pytest
import soundfile
import transformers

import matloom
from matloom.data import subtitles
from matloom.serve.endpoints import transcriptions
from tests.export.sources import folders
from tests.serve.conftest import exported
from tests.serve.servers import serving
from tests.test_encoder_decoder import export
from tests.test_speech import WORDS, whisper  # noqa: F401

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def speech(whisper):  # noqa: F811
    """Yield the folder, a net, and the package's client, for a Whisper that has a tokenizer."""
    folder, _ = whisper
    words = [*folders.SPECIAL, *(f"w{n}" for n in range(len(folders.SPECIAL), WORDS))]
    transformers.BertTokenizer(vocab={w: n for n, w in enumerate(words)}).save_pretrained(folder)
    bundle = export(folder, folder / "sounds", "--wide-weights")
    with (
        serving({"whisper": bundle}) as client,
        openai.OpenAI(base_url=client.url, api_key="none", max_retries=0) as api,
    ):
        yield folder, matloom.connect("emu").load(bundle), api.audio


def test_a_transcription_is_that_of_generate(speech):
    folder, net, audio = speech
    for name in ("sounds/0.wav", "long.wav"):
        request = {"model": "whisper", "file": folder / name, "language": "fr"}
        wanted = "".join(matloom.generate(net, folder / name, language="fr")).strip()
        assert audio.transcriptions.create(**request).text == wanted != ""
        *deltas, done = audio.transcriptions.create(**request, stream=True)
        assert "".join(each.delta for each in deltas) == done.text == wanted
    assert audio.transcriptions.create(**request, response_format="text") == wanted + "\n"
    wanted = "".join(matloom.generate(net, folder / name, task="translate")).strip()
    assert audio.translations.create(model="whisper", file=folder / name).text == wanted


def test_segments_and_subtitles(speech):
    folder, net, audio = speech
    [wanted] = matloom.generate_all(net, [folder / "long.wav"], language="fr", timestamps=True)
    request = {"model": "whisper", "file": folder / "long.wav", "language": "fr"}
    found = audio.transcriptions.create(
        **request, response_format="verbose_json", timestamp_granularities=["segment"]
    )
    assert (found.language, found.duration) == ("french", 2.6)
    assert tuple((x.start, x.end, x.text) for x in found.segments) == wanted.segments
    srt = audio.transcriptions.create(**request, response_format="srt")
    assert srt == subtitles.srt(wanted.segments)


def test_an_upload_is_only_ever_its_own_bytes(speech, monkeypatch):
    folder, _, audio = speech
    sound = (folder / "sounds/0.wav").read_bytes()

    def transcribe(content, name="sound.wav", **options):
        return audio.transcriptions.create(model="whisper", file=(name, content), **options).text

    assert transcribe(sound, str(folder / "long.wav")) == transcribe(sound, "a.npy")
    playlist = f"ffconcat version 1.0\nfile '{folder / 'long.wav'}'\n".encode()
    for content, cause in [(playlist, "not a playlist"), (b"", "The file is empty")]:
        with pytest.raises(openai.BadRequestError, match=cause):
            transcribe(content)
    for option in ({"prompt": "Hello"}, {"timestamp_granularities": ["word"]}, {"language": "xx"}):
        with pytest.raises(openai.BadRequestError, match=next(iter(option))):
            transcribe(sound, **option)
    monkeypatch.setattr(transcriptions, "MOST_MINUTES", 1)
    soundfile.write(long := io.BytesIO(), np.zeros(61 * 8000), 8000, format="flac")
    with pytest.raises(openai.BadRequestError, match="lasts over 1 minutes"):
        transcribe(long.getvalue())


def test_a_translator_completes_a_prompt_with_its_own_beams(tmp_path):
    sizes = {"d_kv": 8, "d_ff": 16, "num_decoder_layers": 1, "decoder_start_token_id": 0}
    settings = {"num_beams": 2, "no_repeat_ngram_size": 2}
    file = exported(tmp_path, "t5", "T5ForConditionalGeneration", generation=settings, **sizes)
    bundle, prompts = matloom.load(file), ["a b c", "q r s t u v w"]
    net = matloom.connect("emu").load(bundle)
    with serving({"t5": bundle}) as client:
        answer = client.ask("/v1/completions", {"prompt": prompts, "max_tokens": 5}).json
        too_long = client.ask("/v1/completions", {"prompt": "a " * 3000})
    wanted = ["".join(matloom.generate(net, prompt, 5)) for prompt in prompts]
    assert [choice["text"] for choice in answer["choices"]] == wanted != ["", ""]
    assert answer["usage"]["prompt_tokens"] == 5 + 9
    assert too_long.problem == (400, "context_length_exceeded")
