"""Sound models, whole. `pytest --slow -s tests/test_pretrained_sound.py` prints the figures.

The speech is espeak-ng's, with noise. No sentence that is measured is in a calibration.
"""

import difflib
import subprocess
import sys
import zipfile
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import torch
import transformers
from torch import nn

import matloom
from matloom.data.recordings import read_recording
from matloom.host.forecast import forecast
from matloom.spec.core.arch import PRESETS
from matloom.support.errors import CapacityError
from tests.export import signals
from tests.export.checks import decibels, device, leaves, run

pytestmark = pytest.mark.slow

SPEECH, RATE = Path(__file__).parent / "speech", signals.RATE
CALIBRATION, UNSEEN = sorted(SPEECH.glob("*.flac")), sorted(SPEECH.glob("sentences/*.opus"))
#: The loudness of the speech and of its noise, which the recordings take in turn.
LEVELS = ((1, 0.003), (0.1, 0.001), (0.5, 0.03), (0.03, 0.0003), (0.3, 0.01), (0.7, 0.001))
#: Silero's detector takes 512 new samples at each step, after the last 64 of the step before.
HOP, CONTEXT = 512, 64


def recordings(paths, pause=0.0, seed=0):
    random = np.random.default_rng(seed)
    for number, path in enumerate(paths):
        loudness, noise = LEVELS[number % len(LEVELS)]
        speech = np.pad(read_recording(path, RATE, 0.0), (int(pause * RATE), 0))
        yield (loudness * speech + random.normal(0, noise, len(speech))).astype(np.float32)


def frames(paths, seed):
    sound = np.concatenate([np.zeros(CONTEXT, np.float32), *recordings(paths, 0.7, seed)])
    return np.lib.stride_tricks.sliding_window_view(sound, CONTEXT + HOP)[::HOP].copy()


def same_words(ours, theirs):
    """Return how many words two lists share, in order, and the length of the longer."""
    matches = difflib.SequenceMatcher(None, ours, theirs, autojunk=False).get_matching_blocks()
    return sum(match.size for match in matches), max(len(ours), len(theirs))


def about_the_mean(found, wanted):
    return decibels(found - wanted.mean(), wanted - wanted.mean())


@pytest.fixture(scope="module")
def silero(tmp_path_factory):
    """Return the folder of the package's models. The package itself would bring torchaudio."""
    folder = tmp_path_factory.mktemp("silero")
    download = "download", "--quiet", "--no-deps", "--dest", folder, "silero-vad==6.3"
    subprocess.run([sys.executable, "-m", "pip", *download], check=True, timeout=600)
    with zipfile.ZipFile(next(folder.glob("*.whl"))) as wheel:
        wheel.extractall(folder)
    return folder / "silero_vad" / "data"


def streamed(path, steps):
    """Return ONNX Runtime's probability at each step, and the state that it took there."""
    session, states = onnxruntime.InferenceSession(path), [np.zeros((2, 1, 128), np.float32)]
    probabilities = []
    for frame in steps:
        feed = {"input": frame[None], "state": states[-1], "sr": np.array(RATE)}
        probability, state = session.run(None, feed)
        probabilities.append(probability)
        states.append(state)
    return np.concatenate(probabilities), np.concatenate(states[:-1], axis=1)


def test_a_voice_detector_streams_with_its_state_on_the_core(silero):
    path, steps = silero / "silero_vad.onnx", frames(UNSEEN, seed=1)
    bundle = matloom.export_model(path, {"input": frames(CALIBRATION * 2, seed=0), "sr": RATE})
    net = device("emu").load(bundle)
    found, (wanted, _) = np.concatenate([net(x[None]) for x in steps]), streamed(path, steps)
    ratio, alike = about_the_mean(found, wanted), np.mean((found > 0.5) == (wanted > 0.5))
    seconds = len(steps) * HOP / RATE
    print(f"{seconds:.1f} s: {ratio:.1f} dB, {alike:.2%} of the decisions\n{bundle.repairs}")
    assert seconds >= 30 and ratio >= 30 and alike >= 0.99

    on_rtl = device("sim").load(bundle)
    np.testing.assert_array_equal(np.concatenate([on_rtl(x[None]) for x in steps[:3]]), found[:3])
    print(f"{on_rtl.stats.cycles:,} cycles a step on the RTL of ulx3s-85f. By estimate:")
    for name, arch in PRESETS.items():
        try:
            cycles = forecast(bundle.graph, arch, 1, 1).cycles
            print(f"{name}: {cycles:,} cycles, {cycles / arch.clock_mhz / 1000:.1f} ms")
        except CapacityError as error:
            print(f"{name}: {error}")


def test_a_voice_detector_takes_its_states_for_any_number_of_streams(silero):
    path, calls = silero / "silero_vad_16k_op15.onnx", []
    for steps in (frames(CALIBRATION * 2, seed=0), frames(UNSEEN[:6], seed=1)):
        wanted, states = streamed(path, steps)
        calls.append({"input": steps, "state": states, "sr": np.array(RATE)})
    bundle = matloom.export_model(path, calls[0])
    found = device("emu").load(bundle)(**calls[1])
    right = onnxruntime.InferenceSession(path).run(["stateN"], calls[1])[0]
    ratios = about_the_mean(found["output"], wanted), decibels(found["stateN"], right)
    print("probabilities {:.1f} dB, states {:.1f} dB".format(*ratios))
    assert min(ratios) >= 30
    run(bundle, calls[1] | {"input": steps[40:42], "state": states[:, 40:42]})


class Spotter(nn.Module):
    """A keyword spotter of the usual size, from the waveform. Its weights are random."""

    def __init__(self):
        super().__init__()
        self.register_buffer("window", torch.hann_window(400))
        self.register_buffer("filters", signals.LogMel(400, 160, 40).filters)
        self.layers = nn.Sequential(
            nn.BatchNorm1d(40, momentum=None),
            *(nn.Conv1d(40, 64, 5, 2), nn.BatchNorm1d(64, momentum=None), nn.ReLU()),
            *(nn.Conv1d(64, 64, 3), nn.BatchNorm1d(64, momentum=None), nn.ReLU()),
        )
        self.head = nn.Linear(64, 12)

    def forward(self, waveform):
        spectra = torch.stft(waveform, 400, 160, window=self.window, return_complex=True)
        log_mel = torch.log(self.filters @ spectra.abs() ** 2 + 1e-6)
        return self.head(self.layers(log_mel).mean(-1))


def test_a_keyword_spotter_computes_its_own_log_mel_spectrogram():
    torch.manual_seed(0)
    calibration, unseen = (
        torch.tensor(np.stack([x[:RATE] for x in recordings(paths, seed=len(paths))]))
        for paths in (CALIBRATION * 4, UNSEEN)
    )
    model = Spotter()
    model(calibration)  # which gives the norms their statistics
    bundle = matloom.export_model(model.eval(), calibration)
    found, wanted = leaves([device("emu").load(bundle)(unseen), model(unseen)])
    ratio, worst = about_the_mean(found, wanted), signals.worst_channel(found, wanted)
    print(f"{ratio:.1f} dB, and {worst:.1f} in the worst channel\n{bundle.repairs}")
    assert ratio >= 28
    run(bundle, unseen[:1, 4000:5600])  # The length is free, and the RTL is slow to simulate.


def test_wav2vec2_writes_the_words_of_pytorch_at_any_length():
    name = "facebook/wav2vec2-base-960h"
    bundle = matloom.export_model(f"hf:{name}", list(recordings(CALIBRATION)))
    model = transformers.AutoModelForCTC.from_pretrained(name)
    processor = transformers.AutoProcessor.from_pretrained(name)
    counts, logits = np.zeros(2, int), []
    with matloom.connect("emu", "ecpix5-85f") as core, torch.no_grad():
        net = core.load(bundle)
        for sound in recordings(UNSEEN):
            inputs = processor(sound, sampling_rate=RATE, return_tensors="pt")
            logits.append([each(**inputs)["logits"][0] for each in (net, model)])
            ours, theirs = (processor.decode(x.argmax(-1)).split() for x in logits[-1])
            counts += same_words(ours, theirs)
            print(f"{decibels(*leaves(logits[-1])):.1f} dB: {ours} {theirs}")
    same, total = counts
    found, wanted = leaves([torch.cat(side) for side in zip(*logits, strict=True)])
    ratio, worst = about_the_mean(found, wanted), signals.worst_channel(found, wanted)
    print(f"{same} of {total} words; {ratio:.1f} dB, and {worst:.1f} in the worst channel")
    assert ratio >= 30 and same >= 0.95 * total
