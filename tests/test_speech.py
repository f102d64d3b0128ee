"""Whisper's language, task and timestamps, long recordings and subtitles."""

import json
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import transformers

import matloom
from matloom.data import subtitles
from matloom.data.recordings import read_recording
from matloom.data.speech import Speech
from matloom.data.subtitles import Cue
from matloom.host.generate.texts import TextRequest
from matloom.host.generate.timestamps import Timestamps
from matloom.tasks import prompts
from matloom.tasks.generate_options import Options
from matloom.tasks.transcripts import Transcript
from tests.test_encoder_decoder import export, heard, hum

END, FIRST_TIME, WORDS = 20, 27, 78
SETTINGS = {
    **dict.fromkeys(["pad_token_id", "bos_token_id", "eos_token_id"], END),
    "decoder_start_token_id": 21,
    "lang_to_id": {"<|en|>": 22, "<|fr|>": 23},
    "task_to_id": {"translate": 24, "transcribe": 25},
    "no_timestamps_token_id": FIRST_TIME - 1,
    "max_initial_timestamp_index": 5,
    "is_multilingual": True,
    "no_repeat_ngram_size": 2,
}


@pytest.fixture(scope="module")
def whisper(tmp_path_factory):
    """Its window is one second. It may not repeat itself, or it would say one word for ever."""
    folder = tmp_path_factory.mktemp("whisper") / "model"
    torch.manual_seed(0)
    sizes = {"d_model": 16, "num_mel_bins": 8, "max_source_positions": 50, "init_std": 0.4}
    for part in ("encoder", "decoder"):
        sizes |= {f"{part}_layers": 1, f"{part}_attention_heads": 2, f"{part}_ffn_dim": 16}
    marks = {name: token for name, token in SETTINGS.items() if name.endswith("_token_id")}
    config = transformers.WhisperConfig(vocab_size=WORDS, max_target_positions=40, **sizes, **marks)
    config.begin_suppress_tokens = None
    transformers.WhisperForConditionalGeneration(config).save_pretrained(folder)
    (folder / "generation_config.json").write_text(json.dumps(SETTINGS))
    transformers.WhisperFeatureExtractor(feature_size=8, chunk_length=1).save_pretrained(folder)
    (folder / "sounds").mkdir()
    for seed in range(3):
        hum(folder / "sounds" / f"{seed}.wav", 0.9, seed)
    hum(folder / "long.wav", 2.6, seed=1)
    return folder, export(folder, folder / "sounds", "--wide-weights")


def theirs(folder, file, **options):
    sound = read_recording(folder / file, 16000, 0)
    uncut = {"truncation": False, "padding": "longest"} if len(sound) > 16000 else {}
    extractor = transformers.WhisperFeatureExtractor.from_pretrained(folder)
    features = extractor(sound, sampling_rate=16000, return_tensors="pt", **uncut).input_features
    model = transformers.WhisperForConditionalGeneration.from_pretrained(folder)
    return model.generate(features, max_new_tokens=8, **options)


@pytest.mark.slow
def test_language_and_task_give_the_tokens_of_transformers(whisper):
    folder, bundle = whisper
    net, texts = matloom.connect("emu").load(bundle), set()
    for options in ({}, {"language": "French"}, {"language": "en", "task": "translate"}):
        found = list(matloom.generate(net, folder / "sounds/0.wav", 8, **options))
        [ids] = theirs(folder, "sounds/0.wav", force_unique_generate_call=True, **options).tolist()
        assert found == [token for token in ids[ids.index(FIRST_TIME - 1) + 1 :] if token != END]
        texts.add(tuple(found))
    assert len(texts) > 1


@pytest.mark.slow
def test_a_long_recording_has_the_segments_of_transformers(cli, whisper, tmp_path):
    folder, bundle = whisper
    [found] = theirs(folder, "long.wav", return_timestamps=True, return_segments=True)["segments"]
    words = [[token for token in each["tokens"].tolist() if token < FIRST_TIME] for each in found]
    wanted = [
        Cue(round(float(each["start"]), 2), round(float(each["end"]), 2), " ".join(map(str, ids)))
        for each, ids in zip(found, words, strict=True)
    ]
    assert len(wanted) > 3 and any(each.start % 1 > 0.1 for each in wanted)
    stream = matloom.generate(matloom.connect("emu").load(bundle), folder / "long.wav", 8)
    assert list(stream) == [token for ids in words for token in ids]
    assert stream.segments == wanted

    command = "generate", folder / "model.loom", "--input", folder / "long.wav", "--tokens", 8
    assert cli(*command, "-o", tmp_path / "long.srt").out.startswith("[00:00:00.")
    assert (tmp_path / "long.srt").read_text() == subtitles.srt(wanted)
    assert cli(*command, "--timestamps", "--json").json["segments"][0] == wanted[0]._asdict()
    assert ".srt or .vtt" in cli(*command, "-o", tmp_path / "long.doc").err
    assert "no language 'xx'" in cli(*command, "--language", "xx").err


@pytest.mark.slow
def test_a_window_of_a_long_recording_may_fill_the_decoder(whisper, monkeypatch):
    folder, bundle = whisper
    monkeypatch.setattr(prompts, "ANSWER_TOKENS", 8)
    reader = prompts.PromptReader(bundle)
    [short], [long] = (reader.read(folder / name, None) for name in ("sounds/0.wav", "long.wav"))
    assert (short.most, long.most) == (8, 40 - len(reader.start) + 1)
    assert (short.seconds, long.seconds) == (0.9, 2.6)


@pytest.mark.slow
def test_a_result_has_the_segments_of_all_its_samples(whisper):
    folder, bundle = whisper
    features = heard(folder / "sounds/0.wav", bundle)["input_features"]
    given = [features, np.concatenate([features, features])]
    net = matloom.connect("emu").load(bundle)
    once, twice = matloom.generate_all(net, given, 3, timestamps=True)
    assert once.segments and twice.segments == 2 * once.segments


def test_the_rules_of_timestamps_are_those_of_transformers():
    processor = transformers.WhisperTimeStampLogitsProcessor(
        transformers.GenerationConfig(**SETTINGS), begin_index=1
    )
    rules, rng = Timestamps(FIRST_TIME, END, 5), np.random.default_rng(0)
    for _ in range(20):
        said = []
        while len(said) < 8:
            scores = rng.normal(0, 3, WORDS).astype(np.float32) + 4 * (np.arange(WORDS) < END)
            wanted = processor(torch.tensor([[21, *said]]), torch.tensor(scores[None]).float())[0]
            np.testing.assert_array_equal(rules.adjust(np.arange(WORDS), scores, said), wanted)
            said.append(int(wanted.argmax()))


SPEECH = Speech({"en": 22, "fr": 23}, {"translate": 24, "transcribe": 25}, 26, 27, 5, 100)


@pytest.mark.parametrize(
    ("tokens", "times", "settled"),
    [
        ([28, 1, 37, 37, 2, 47], [(2, 20), (20, 40)], 90),
        ([28, 1, 37, 38, 2], [(2, 20)], 20),
        ([28, 1, 2], [(0, 2)], 90),
        ([27, 1, 2], [(0, 90)], 90),
    ],
    ids=["closed", "open", "no pair", "no end"],
)
def test_the_next_window_starts_where_the_last_whole_segment_ended(tokens, times, settled):
    found, frames = SPEECH.segments(tokens, 90)
    assert ([each[:2] for each in found], frames) == (times, settled)


def transcribed(windows, frames, seconds=None, **options):
    """Return the pieces and the segments, if a model answers each window with these tokens."""
    windows = iter(windows)
    engine = SimpleNamespace(
        add=lambda request: SimpleNamespace(
            tokens=[*next(windows), END], stop_reason=None, error=None, request=request, prompt=[]
        )
    )
    letters = SimpleNamespace(text=lambda ids: "".join(" " + "_abcde"[token] for token in ids))
    reader = SimpleNamespace(speech=SPEECH, tokenizer=letters)
    recording = prompts.Prompt([], {"features": np.zeros((1, 1, frames))}, 9, True, seconds=seconds)
    transcript = Transcript(engine, TextRequest([], 9), recording, reader, Options(**options))
    pieces = []
    while transcript.stop_reason is None:
        transcript.text.stop_reason = "end"
        pieces += transcript.new_pieces()
    return pieces, transcript.segments


def test_a_segment_with_no_closing_timestamp_ends_with_the_sound():
    assert transcribed([[27, 1, 2]], frames=100, seconds=0.25)[1] == [Cue(0, 0.25, " a b")]


def test_no_window_starts_in_the_padding_after_the_sound():
    windows = [[27, 1, 42, 42], [27, 5, 37]]
    assert transcribed(windows, frames=100, seconds=0.25)[0] == [" a"]
    assert transcribed(windows, frames=100, seconds=0.5)[0] == [" a", " e"]


@pytest.mark.parametrize(
    ("stop", "said"),
    [("b c", [" a "]), (" c", [" a b"]), ("d e", [" a b", " c "]), ("b x", [" a b", " c d", " e"])],
)
def test_a_stop_string_is_found_across_segments_and_windows(stop, said):
    pieces, segments = transcribed([[27, 1, 2, 37, 37, 3, 4, 47], [27, 5, 37]], 150, stop=stop)
    assert pieces == [segment.text for segment in segments] == said


def test_a_call_chooses_the_tokens_that_the_decoder_starts_with():
    usual = (21,), (22, 23), (26,)
    assert SPEECH.start(usual, "<|FR|>", None, True) == ((21,), (23,), (25,))
    assert SPEECH.start(usual, None, "translate", False) == ((21,), (22, 23), (24,), (26,))
    with pytest.raises(matloom.MatloomError, match="does not offer timestamps"):
        Speech().start(usual, None, None, True)


def test_subtitles_have_their_formats():
    segments = [
        Cue(0, 1.5, " a <b>\n\nc"),
        Cue(2, 3, " "),
        Cue(3599.9996, 3725.02, "d"),
    ]
    assert subtitles.srt(segments) == (
        "1\n00:00:00,000 --> 00:00:01,500\na <b> c\n\n2\n01:00:00,000 --> 01:02:05,020\nd\n\n"
    )
    assert subtitles.vtt(segments[:1]) == (
        "WEBVTT\n\n00:00:00.000 --> 00:00:01.500\na &lt;b&gt; c\n\n"
    )
