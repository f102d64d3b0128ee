"""Encoder-decoder models: exported from the encoder's inputs, and encoded once for each text."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import soundfile
import torch
import transformers

import matloom
from examples import transcribe
from matloom.cli import main
from matloom.data.description import Description
from matloom.data.recordings import read_recording
from matloom.data.samples import read_input
from matloom.export.decoders import with_decoder_inputs
from matloom.export.sources.models import load_model
from matloom.host.generate.cache import Entry
from matloom.host.generate.decoder import Decoder
from tests.export.sources import folders
from tests.host.decoding import Stepper
from tests.test_engine import come_and_go

LANGUAGES = {"<|en|>": 31, "<|fr|>": 32}


def export(folder, calibration, *options):
    words = "--calibrate", calibration, *options, "-o", folder / "model.loom"
    assert main(["export", f"hf:{folder}", *map(str, words)]) == 0
    return matloom.load(folder / "model.loom")


def heard(path, bundle):
    return read_input(path, Description.from_metadata(bundle.metadata)).parts[0]


def hum(path, seconds, seed):
    noise = np.random.default_rng(seed).normal(0, 0.01, int(8000 * seconds))
    soundfile.write(path, noise + np.sin(np.arange(len(noise)) * (seed + 1) / 9) / 4, 8000)


@pytest.fixture(scope="module")
def speech(tmp_path_factory):
    """A model whose window is one second."""
    folder = tmp_path_factory.mktemp("speech") / "model"
    torch.manual_seed(0)
    sizes = {"d_model": 16, "num_mel_bins": 8, "max_source_positions": 50, "init_std": 0.4}
    for part in ("encoder", "decoder"):
        sizes |= {f"{part}_layers": 1, f"{part}_attention_heads": 2, f"{part}_ffn_dim": 16}
    marks = {"pad_token_id": 0, "bos_token_id": 0, "eos_token_id": 0, "decoder_start_token_id": 2}
    config = transformers.WhisperConfig(
        vocab_size=len(folders.WORDS), max_target_positions=40, **sizes, **marks
    )
    config.begin_suppress_tokens = None
    transformers.WhisperForConditionalGeneration(config).save_pretrained(folder)
    settings = {"lang_to_id": LANGUAGES, "no_timestamps_token_id": 34, "is_multilingual": True}
    (folder / "generation_config.json").write_text(json.dumps(marks | settings))
    transformers.WhisperFeatureExtractor(feature_size=8, chunk_length=1).save_pretrained(folder)
    (folder / "sounds").mkdir()
    for seed in range(3):
        hum(folder / "sounds" / f"{seed}.wav", 0.9, seed)
    return folder, export(folder, folder / "sounds", "--wide-weights")


def test_a_recording_gives_the_tokens_of_transformers_window_by_window(speech, tmp_path):
    folder, bundle = speech
    assert json.loads(bundle.metadata["generation"])["decoder_start"] == [[2], [31, 32], [34]]
    hum(path := tmp_path / "long.flac", 1.7, seed=1)
    windows = torch.tensor(
        read_input(path, Description.from_metadata(bundle.metadata)).parts[0]["input_features"]
    )
    assert len(windows) == 2
    model = transformers.WhisperForConditionalGeneration.from_pretrained(folder)
    wanted = [model.generate(x[None], max_new_tokens=4)[0].tolist() for x in windows]
    with matloom.connect("emu") as device:
        net = device.load(bundle)
        assert list(matloom.generate(net, path, 4)) == wanted[0] + wanted[1]
        assert list(matloom.generate(net, windows[1], 4, cache=False)) == wanted[1]


def test_each_file_of_a_folder_has_an_answer_of_its_own(speech, tmp_path, cli):
    folder, bundle = speech
    for seed, (name, seconds) in enumerate({"a.wav": 0.8, "b.flac": 1.7, "c.wav": 0.9}.items()):
        hum(tmp_path / name, seconds, seed)
    net = matloom.connect("emu").load(bundle)
    alone = {path.name: list(matloom.generate(net, path, 3)) for path in sorted(tmp_path.iterdir())}
    assert {each.name: each.text for each in matloom.generate_all(net, tmp_path, 3)} == alone
    with pytest.raises(matloom.MatloomError, match=r"3 inputs.*generate_all"):
        matloom.generate(net, tmp_path, 3)
    words = ["generate", folder / "model.loom", "--input", tmp_path, "--tokens", 3]
    assert cli(*words).out.splitlines() == [f"{name}: {ids}" for name, ids in alone.items()]
    assert cli(*words, "--json").json["names"] == list(alone)


@pytest.mark.parametrize(
    ("file", "entries", "languages"),
    [
        ("config.json", {"forced_decoder_ids": [[1, 32], [2, 34]]}, [32]),
        ("generation_config.json", {"forced_decoder_ids": [[1, 31], [2, 34]]}, [31]),
        ("generation_config.json", {"forced_decoder_ids": [[1, None], [2, 34]]}, [31, 32]),
        ("generation_config.json", {"language": "fr"}, [32]),
    ],
)
def test_a_language_is_fixed_wherever_transformers_finds_it(
    speech, tmp_path, file, entries, languages
):
    folder = shutil.copytree(speech[0], tmp_path / "model")
    folders.edit(folder / file, **entries)
    features = heard(folder / "sounds" / "0.wav", speech[1])
    _, metadata = with_decoder_inputs(load_model(f"hf:{folder}").model, features)
    assert Description.from_metadata(metadata).generation["decoder_start"] == [[2], languages, [34]]


def test_recordings_in_python_give_the_commands_bundle(speech, tmp_path):
    folder, _ = speech
    files = sorted((folder / "sounds").iterdir())
    arrays = [read_recording(file, 16000, 0) for file in files]
    arrays[0] = {"array": arrays[0], "sampling_rate": 16000}
    matloom.export_model(f"hf:{folder}", arrays, wide_weights=True).save(tmp_path / "m.loom")
    assert (tmp_path / "m.loom").read_bytes() == (folder / "model.loom").read_bytes()


def test_on_the_rtl_the_encoder_runs_once_and_the_logits_are_the_graphs(speech):
    folder, bundle = speech
    one, other = (heard(folder / "sounds" / f"{n}.wav", bundle) for n in range(2))
    with matloom.connect("verilator") as device:
        stepper = Stepper(net := device.load(bundle), 8, texts=2, source=one)
        stepper.extend((first := stepper.new(one), [2, 31, 34]), (stepper.new(other), [2]))
        before = net.stats.macs
        stepper.extend((first, [7]))
    # The layers, attention over 32 cells and over the encoder's 64, and the head.
    assert net.stats.macs - before == 8 * 16 * 16 + 2 * 16 * (32 + 64) + 16 * len(folders.WORDS)


def test_a_boards_core_gives_a_single_token(speech):
    """Its costs are also worked out for a pass that attends over no cell of the encoder."""
    folder, bundle = speech
    net = matloom.connect("emu", "ecpix5-85f").load(bundle)
    stream = matloom.generate(net, folder / "sounds" / "0.wav", 1)
    assert list(stream) == list(matloom.generate(net, folder / "sounds" / "0.wav", 1, cache=False))
    assert stream.tokens == 1


def test_the_language_of_the_last_recording_is_checked_with_the_first_token(speech, monkeypatch):
    folder, bundle = speech
    net, path = matloom.connect("emu").load(bundle), folder / "sounds" / "0.wav"
    wanted = list(matloom.generate(net, path, 1, stop=(), drafts=False))
    steps, step = [], Decoder.step
    monkeypatch.setattr(Decoder, "step", lambda self, x: steps.append(x) or step(self, x))
    assert list(matloom.generate(net, path, 1, stop=())) == wanted
    [[_, language, _]] = steps
    # A wrong guess costs a step, and changes nothing.
    [net.kept._last_pick] = set(LANGUAGES.values()) - {language.token}
    assert list(matloom.generate(net, path, 1, stop=())) == wanted
    assert len(steps) == 3


def test_the_host_keeps_the_same_keys_and_values_in_real_numbers(speech):
    folder, bundle = speech
    source = heard(folder / "sounds" / "0.wav", bundle)
    stepper = Stepper(matloom.connect("emu").load(bundle), 8, source=source)
    stepper.decoder._cause = lambda row: "every text is measured"
    with stepper.session.turn():
        [(_, suspect)] = stepper.decoder.step([Entry(stepper.new(source), 0, 2, best=1)])
    np.testing.assert_allclose(suspect.found, suspect.expected, atol=0.02 * suspect.found.std())


def test_recordings_that_come_and_go_get_their_own_tokens(speech):
    folder, bundle = speech
    sources = [heard(folder / "sounds" / f"{n}.wav", bundle) for n in range(3)]
    come_and_go(bundle, seed=0, count=5, sources=sources)


def test_the_commands_take_a_recording_or_say_what_does(cli, speech, capsys):
    folder, _ = speech
    bundle, sound = folder / "model.loom", folder / "sounds" / "0.wav"
    assert cli("generate", bundle, "--input", sound, "--tokens", 2, "--json").json["tokens"] == 2
    assert cli("verify", f"hf:{folder}", bundle, sound).status == 0
    transcribe.main([str(bundle), str(sound)])
    assert capsys.readouterr().out.startswith("0.wav: ")
    assert "takes 40 tokens" in cli("generate", bundle, "--input", sound, "--tokens", 50).err
    assert "--input FILE" in cli("generate", bundle, "some text").err
    assert "matloom generate" in cli("run", bundle, sound, "-o", folder / "out.npy").err


def test_a_recording_far_from_the_calibration_is_refused(speech):
    folder, bundle = speech
    features = heard(folder / "sounds" / "0.wav", bundle)["input_features"]
    with matloom.connect("emu") as device, pytest.raises(matloom.RangeError, match="was clipped"):
        list(matloom.generate(device.load(bundle), features * 100, 1))


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["T5ForConditionalGeneration", "BartForConditionalGeneration"])
def test_texts_give_the_text_of_transformers(cli, kind, tmp_path):
    marks = {"pad_token_id": 0, "eos_token_id": 3, "decoder_start_token_id": 0}
    sizes = {"d_kv": 8, "d_ff": 16, "num_decoder_layers": 1, "tie_word_embeddings": False}
    if kind.startswith("Bart"):
        sizes = {"decoder_layers": 1, "decoder_attention_heads": 2, "init_std": 0.4}
        sizes |= {"max_position_embeddings": 64, "encoder_ffn_dim": 16, "decoder_ffn_dim": 16}
    model = folders.save(folder := tmp_path / "model", kind, **marks, **sizes)
    letters = np.random.default_rng(0).choice(folders.WORDS[5:31], (8, 12))
    texts = [" ".join(row[: 5 + n]) for n, row in enumerate(letters)]
    Path(path := tmp_path / "texts.txt").write_text("\n".join(texts))
    export(folder, path, "--wide-weights")
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    found = cli("generate", folder / "model.loom", "--prompts", path, "--tokens", 5, "--json")
    options = {"max_new_tokens": 5, "output_logits": True, "return_dict_in_generate": True}
    ties = 0
    for text, ours in zip(texts, found.json["texts"], strict=True):
        answer = model.generate(tokenizer(text, return_tensors="pt").input_ids, **options)
        best, second = torch.cat(answer.logits).topk(2).values.T
        # The logits' rounding is about 0.001, so it may swap two that are closer than this.
        tied = (best - second < 0.003).nonzero().flatten().tolist()
        sure = answer.sequences[0, : 1 + tied[0]] if tied else answer.sequences[0]
        wanted = tokenizer.decode(sure, skip_special_tokens=True)
        assert ours.startswith(wanted) if tied else ours == wanted
        ties += bool(tied)
    assert ties <= 1
    assert any(found.json["texts"])
    # Sources of several lengths share each pass here, and so do their beams.
    answers = (
        model.generate(
            tokenizer(text, return_tensors="pt").input_ids, max_new_tokens=5, num_beams=3
        )
        for text in texts
    )
    words = "generate", folder / "model.loom", "--prompts", path, "--tokens", 5, "--beams", 3
    wanted = [tokenizer.decode(ids[0], skip_special_tokens=True) for ids in answers]
    assert cli(*words, "--json").json["texts"] == wanted


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["dynamic", "longrope"])
def test_rotary_factors_that_depend_on_the_length_are_those_of_transformers(kind, tmp_path):
    rotary = {"rope_type": kind, "factor": 4.0, "rope_theta": 100.0}
    if kind == "longrope":
        rotary |= {"short_factor": [1.0] * 4, "long_factor": [3.0] * 4}
        rotary |= {"original_max_position_embeddings": 32}
    model = folders.save(tmp_path, "LlamaForCausalLM", rope_parameters=rotary)
    ids = torch.randint(len(folders.WORDS), (8, 70))
    bundle = matloom.export_model(model, ids[:, :20], wide_weights=True)
    with matloom.connect("emu") as device:
        for length in (20, 33, 70):
            comparison = matloom.compare(model, device.load(bundle), ids[:1, :length], tolerance=45)
            assert comparison.passed
