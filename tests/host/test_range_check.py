"""A call whose answer is wrong is refused, and no other is."""

import pickle
import sys

import numpy as np
import pytest
import torch
from torch import nn

import matloom
from matloom import DeviceError, MatloomError, RangeError, SaturationWarning
from matloom.host.ranges import history
from matloom.host.standalone import build_standalone
from matloom.spec.model import real
from tests.export.checks import TARGETS, Function, cases, decibels, device, leaves
from tests.host import straying

pytestmark = pytest.mark.filterwarnings("error::matloom.SaturationWarning")


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def loaded(model, calibration, **options):
    return device("emu").load(matloom.export_model(model, calibration), **options)


def accuracy(found, model, *inputs):
    return decibels(*leaves(found), *leaves(model(*inputs)))


def refusal(net, *inputs, match=None):
    with pytest.raises(RangeError, match=match) as caught:
        net(*inputs)
    return caught.value


def generalized_mean():
    return nn.Sequential(
        nn.Linear(16, 16, bias=False),
        Function(lambda x: x.clamp(min=1e-6).pow(3).mean(1).pow(1 / 3)),
    )


def logarithm():
    return Function(lambda x: torch.log(x + 1e-6))


def energy():
    return Function(lambda x, layer: layer(x).square().mean(1), layer=nn.Linear(16, 16, False))


def positive(*shape):
    return lambda: torch.rand(32, *shape) + 0.05


def normal(*shape):
    return lambda: torch.randn(32, *shape)


@cases(
    pixels=(lambda: nn.Linear(8, 4), positive(8), lambda x: x * 255, "'input' was clipped"),
    zeros_in_a_logarithm=(logarithm, positive(8), lambda x: x * (x > 0.3), "too steep"),
    outside_a_logarithms_domain=(logarithm, positive(8), torch.neg, "undefined"),
    a_thirtieth_in_a_cube=(generalized_mean, normal(24, 16), lambda x: x / 30, "too little"),
    outliers_in_a_norm=(
        lambda: Function(nn.functional.normalize),
        positive(16),
        lambda x: x * torch.tensor([30.0] + [1.0] * 15),
        "'inputs_0' was clipped",
    ),
    a_hundredth_in_a_square=(energy, normal(4, 16), lambda x: x / 100, "too little"),
    faint_with_few_outputs=(lambda: nn.Linear(8, 1, False), normal(8), lambda x: x / 1e4, "little"),
    a_longer_sum=(
        lambda: Function(lambda x: x.sum(1)),
        positive(5, 4),
        lambda x: x.repeat(1, 12, 1),
        "Results inside the model",
    ),
    as_large_as_a_float=(lambda: nn.Linear(8, 4), normal(8), lambda x: x * 1e37, "was clipped"),
)
def test_a_wrong_call_is_refused_alike_on_every_target(case, tmp_path):
    make, draw, stray, cause = case
    model = make()
    matloom.export_model(model, draw()).save(tmp_path / "model.loom")
    x, refusals = draw(), set()
    for target in TARGETS:
        net = device(target).load(matloom.load(tmp_path / "model.loom"))
        assert accuracy(net(x), model, x) > 30
        error = refusal(net, stray(x), match=cause)
        assert not accuracy(error.outputs, model, stray(x)) > 20
        refusals.add((str(error), *error.samples))
    assert len(refusals) == 1


def test_every_clipped_call_is_refused_and_the_error_has_the_cores_results():
    net, x = loaded(nn.Linear(8, 4), torch.randn(64, 8)), torch.randn(3, 8) * 1000
    errors = [refusal(net, x) for _ in range(100)]
    assert isinstance(errors[-1], MatloomError) and errors[-1].samples == [0, 1, 2]
    assert net.stats.saturations >= 20
    with pytest.warns(SaturationWarning, match="samples 0, 1, 2") as caught:
        returned = device("emu").load(net.bundle, out_of_range="warn")(x)
    assert [(each.filename, each.message.samples) for each in caught] == [(__file__, [0, 1, 2])]
    assert torch.equal(pickle.loads(pickle.dumps(errors[0])).outputs, returned)
    with pytest.raises(MatloomError, match='"error" or "warn"'):
        device("emu").load(net.bundle, out_of_range="ignore")


FAINT = [3, 100, 101, 250, 512, 700, 701, 900, 999]


@pytest.mark.parametrize("shape", [(1000, 16), (10, 100, 16), (1, 1000, 16)])
def test_a_few_faint_rows_among_many_are_named(shape):
    model = nn.Sequential(nn.LayerNorm(16, eps=1e-12), nn.Linear(16, 4))
    x = torch.randn(1000, 16)
    bundle = matloom.export_model(model, x)
    x[FAINT] /= 10_000
    # So little memory cuts the call into batches.
    with matloom.connect("emu", matloom.Arch(memory_bytes=16 << 10)) as small:
        error = refusal(small.load(bundle), x.reshape(shape))
    assert error.samples == sorted({row * shape[0] // 1000 for row in FAINT})


@pytest.mark.parametrize(("steps", "period"), [(65534, 4), (21845, 2)])
def test_a_mean_whose_weights_skip_a_tones_troughs_is_refused(steps, period):
    model = Function(lambda x: x.relu().mean(1))
    bundle = matloom.export_model(model, torch.randn(2, 100, 4))
    tone = 2 * torch.cos(torch.arange(steps) * 2 * torch.pi / period + 0.3)
    x = tone[:, None] + 0.3 * torch.randn(1, steps, 4)
    error = refusal(device("emu").load(bundle), x, match="round unevenly")
    assert accuracy(error.outputs, model, x) < 15
    with pytest.raises(MatloomError, match="round unevenly"):
        build_standalone(bundle, "axi-16x16", {"inputs_0": x.shape})
    assert build_standalone(bundle, "axi-16x16", {"inputs_0": (1, 8192, 4)}).memory


def test_samples_are_counted_along_their_own_axis():
    layer = nn.TransformerEncoderLayer(16, 2, 32)
    net, x = loaded(layer, torch.randn(6, 8, 16)), torch.randn(6, 5, 16)
    x[:, 3] *= 1000
    assert refusal(net, x).samples == [3]


def test_a_quiet_output_that_is_wrong_beside_a_loud_one_is_refused():
    model = nn.Linear(2, 2, bias=False)
    model.weight.data = torch.tensor([[1000.0, 0.0], [0.0, 0.01]])
    net, x = loaded(model, torch.randn(200, 2)), torch.tensor([[1.0, 1.0], [1.0, 100.0]])
    assert refusal(net, x).samples == [1]


@cases(
    pixels=(lambda: nn.Linear(8, 4), lambda x: x * 255),
    a_tenth_in_a_cube=(generalized_mean, lambda x: x / 10),
)
def test_calibrating_on_inputs_like_the_call_ends_the_error(case):
    make, stray = case
    model = make()
    draw = normal(24, next(model.parameters()).shape[1])
    x = stray(draw())
    assert accuracy(loaded(model, stray(draw()))(x), model, x) > 30


@cases(
    small_beside_a_bias=(lambda: nn.Linear(8, 4), lambda x: x / 1000),
    clipped_where_tanh_is_flat=(nn.Tanh, lambda x: x * 50),
    padded_with_zeros=(lambda: nn.LayerNorm(8), lambda x: nn.functional.pad(x, (0, 0, 0, 40))),
    some_rows_faint=(
        lambda: nn.Linear(8, 8, False),
        lambda x: x * torch.logspace(-6, 0, 6)[:, None],
    ),
)
def test_an_unusual_input_that_is_answered_rightly_is_not_refused(case):
    make, stray = case
    model, x = make(), stray(torch.randn(8, 6, 8))
    assert accuracy(loaded(model, torch.randn(32, 6, 8))(x), model, x) > 30


@pytest.mark.parametrize("features", [1, 2, 3, 8])
def test_a_result_that_is_near_zero_by_chance_is_not_refused(features):
    model, x = nn.Linear(features, 1, bias=False), torch.randn(200_000, features)
    assert accuracy(loaded(model, x[:500])(x), model, x) > 35


def test_an_ordinary_call_is_not_measured(monkeypatch):
    model = nn.Sequential(nn.Linear(16, 32), nn.LayerNorm(32), nn.GELU(), nn.Linear(32, 10))
    net = loaded(model, torch.randn(200, 16))
    monkeypatch.delattr(real, "evaluate")
    net(torch.randn(1000, 16))


@pytest.mark.parametrize("width", [16, 24, 64])
def test_a_norm_of_equal_values_is_zero(width):
    net = loaded(nn.Sequential(nn.Tanh(), nn.LayerNorm(width)), torch.rand(64, width))
    assert not net(torch.rand(40, 1).expand(40, width)).any()


def test_the_one_input_of_two_that_strayed_is_named():
    class Similarity(nn.Module):
        def forward(self, query, key):
            return nn.functional.cosine_similarity(query, key)

    query, key = torch.randn(2, 64, 16)
    refusal(loaded(Similarity(), (query, key)), query, key / 3000, match="The input 'key'")


def test_silence_in_the_logarithm_of_a_large_spectrogram_is_refused():
    spectrogram = torch.rand(2, 80, 400) + 0.05
    net = loaded(logarithm(), spectrogram)
    spectrogram[1, :, 300:] = 0
    assert refusal(net, spectrogram, match="too steep").samples == [1]


@cases(
    a_difference=(lambda a, b: nn.functional.normalize(a - b), lambda a, b: (a, a + b * 3e-4)),
    after_a_relu=(
        lambda a, b: nn.functional.normalize((a + b).relu()),
        lambda a, b: (a.abs() * torch.tensor([1e-4] * 4 + [-1.0] * 12), 0 * b),
    ),
)
def test_a_row_that_turns_faint_on_its_way_to_a_norm_is_refused(case):
    function, stray = case
    net = loaded(Function(function), tuple(torch.randn(2, 64, 16)))
    assert refusal(net, *stray(*torch.randn(2, 8, 16))).samples == list(range(8))


def test_a_filter_whose_rounded_weights_miss_its_stop_band_is_refused():
    taps = torch.sinc(torch.linspace(-3, 3, 31)) * torch.hann_window(31, periodic=False)
    model = nn.Conv1d(1, 1, 31, bias=False)
    model.weight.data[0, 0] = torch.eye(31)[15] - taps / taps.sum()
    net = loaded(model, torch.randn(16, 1, 400))
    x = 3 * torch.sin(0.05 * torch.arange(400.0)) + 0.03 * torch.randn(1, 1, 400)
    assert accuracy(refusal(net, x).outputs, model, x) < 15


def test_one_stream_of_several_is_named_though_the_batch_is_fixed():
    model = Function(lambda x, norm: norm(x.reshape(8, 16)), norm=nn.LayerNorm(16, eps=1e-12))
    net, x = loaded(model, torch.randn(8, 16)), torch.randn(8, 16)
    x[5] /= 10_000
    assert refusal(net, x).samples == [5]


def test_many_faint_samples_of_one_value_are_no_chance():
    net = loaded(nn.Linear(1, 1, bias=False), torch.randn(200, 1))
    assert len(refusal(net, torch.randn(50, 1) / 10_000).samples) > 40


def test_a_sparse_table_is_not_faint():
    model, x = nn.Linear(500, 1), torch.randn(4000, 500) * (torch.rand(4000, 500) < 0.01)
    assert accuracy(loaded(model, x)(x), model, x) > 35


def test_compare_sees_the_cores_results_where_a_call_is_refused():
    model = nn.Linear(8, 4)
    comparison = matloom.compare(model, loaded(model, torch.randn(64, 8)), torch.randn(9, 8) * 1e3)
    assert comparison.exact and not comparison.passed


def test_a_lower_tolerance_at_export_holds_for_calls_too():
    x, model = torch.randn(64, 16), nn.Linear(16, 16, bias=False)
    refusal(loaded(model, x), x / 2000)
    found = device("emu").load(matloom.export_model(model, x, tolerance=5))(x / 2000)
    assert 5 < accuracy(found, model, x / 2000) < 20


class Smoothed(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("level", torch.zeros(1, 8))

    def forward(self, x):
        self.level = 0.8 * self.level + 0.2 * x
        return self.level


@pytest.fixture
def stream():
    return loaded(Smoothed(), list(torch.randn(100, 1, 8)))


@pytest.mark.parametrize("before", [0, 5, 45])
def test_a_stream_is_refused_for_as_long_as_its_state_is_off(stream, before, monkeypatch):
    monkeypatch.setattr(history, "_MOST_STEPS", 20)
    model, steps, refused = Smoothed(), torch.randn(before + 120, 1, 8), []
    steps[before] *= 1000
    for number, x in enumerate(steps):
        wanted = model(x)
        try:
            assert decibels(stream(x).numpy(), wanted.numpy()) > 19
        except RangeError as error:
            assert decibels(error.outputs.numpy(), wanted.numpy()) < 21
            refused.append(number - before)
    assert refused[:20] == list(range(20)) and refused[-1] < 45
    # The state has come right again, so no step is measured any more.
    monkeypatch.delattr(real, "evaluate")
    stream(steps[-1])


def test_a_reset_ends_the_refusals(stream):
    x = torch.randn(1, 8)
    first = stream(x)
    refusal(stream, x * 1000, match="was clipped")
    refusal(stream, x, match=r"earlier call.*reset\(\)")
    stream.reset()
    assert torch.equal(stream(x), first)


def test_a_step_that_is_interrupted_anywhere_is_right_or_refused(stream):
    """Ctrl-C strikes at each line of the driver in turn, and then the same call is made again."""
    x = np.random.default_rng(0).normal(size=(1, 8))
    _, wanted = stream(x), stream(x)
    files = tuple(f"host/{name}.py" for name in ("driver", "stream_state", "ranges/history"))
    outcomes = set()
    for line in range(1000):
        countdown = iter(range(line, -1, -1))

        def interrupt(frame, event, _, countdown=countdown):
            if not frame.f_code.co_filename.endswith(files):
                return None
            if event == "line" and not next(countdown):
                raise KeyboardInterrupt
            return interrupt

        stream.reset()
        stream(x)
        sys.settrace(interrupt)
        try:
            stream(x)
            break
        except KeyboardInterrupt:
            pass
        finally:
            sys.settrace(None)
        try:
            np.testing.assert_array_equal(stream(x), wanted)
            outcomes.add("right")
        except DeviceError as error:
            assert "reset()" in str(error)
            outcomes.add("refused")
    assert outcomes == {"right", "refused"} and line < 999


class Language(nn.Module):
    """A causal model in which the last token of the vocabulary is far out of range."""

    def __init__(self):
        super().__init__()
        self.embed, self.keys, self.values = (
            nn.Embedding(300, 16),
            *(nn.Linear(16, 16) for _ in "kv"),
        )
        self.head = nn.Linear(16, 300)
        self.embed.weight.data[-1] *= 60

    def forward(self, ids):
        x = self.embed(ids)
        mixed = nn.functional.scaled_dot_product_attention(
            x.tanh(), self.keys(x).tanh(), self.values(x), is_causal=True
        )
        return self.head(mixed + x.tanh())


@pytest.mark.parametrize("cache", [True, False])
def test_generation_refuses_logits_that_an_earlier_token_spoiled(cache):
    model = Language()
    model.head.bias.data[-1] = -10
    net = loaded(model, torch.randint(299, (16, 24)))
    assert len(list(matloom.generate(net, [1, 2, 3], 40, cache=cache))) == 40
    with pytest.raises(RangeError, match="were clipped") as caught:
        list(matloom.generate(net, [1, 299, 3], 4, cache=cache))
    assert caught.value.samples == [0] and caught.value.outputs[0].shape == (300,)
    lenient = device("emu").load(net.bundle, out_of_range="warn")
    with pytest.warns(SaturationWarning) as warned:
        assert len(list(matloom.generate(lenient, [1, 299, 3], 4, cache=cache))) == 4
    assert len(warned) == 1


@pytest.mark.parametrize("cache", [True, False])
def test_generation_goes_on_where_a_saturation_does_no_harm(cache):
    model = Language()
    model.values.weight.data /= 1000
    model.values.bias.data /= 1000
    net = loaded(model, torch.randint(299, (16, 24)))
    assert len(list(matloom.generate(net, [1, 299, 3], 40, cache=cache))) == 40
    assert net.stats.saturations > 0


@pytest.mark.parametrize(
    "seeds",
    [(*range(6), 52, 93, 188, 3067), pytest.param(range(10000, 10300), marks=pytest.mark.slow)],
    ids=["few", "many"],
)
def test_random_models_return_no_wrong_sample(seeds):
    calls = [call for seed in seeds for call in straying.calls(seed)]
    assert sum(call.worst < straying.WRONG for call in calls) > len(calls) / 10
    assert [call for call in calls if call.worst_returned < straying.WRONG] == []
    accurate = [call for call in calls if call.worst_centred >= straying.ACCURATE]
    assert sum(bool(call.refusal) for call in accurate) <= len(accurate) / 1000


def test_every_sample_of_a_marginal_model_is_measured():
    torch.manual_seed(3)
    model = nn.Sequential(straying.Function(torch.exp), straying.attention()).eval()
    calibration, x = straying.DATA["log-normal"](2, 256, 6, 16).clamp(max=5.5)
    bundle = matloom.export_model(model, calibration[:32])
    assert bundle.graph.marginal
    with pytest.raises(matloom.RangeError, match="near its tolerance") as caught:
        straying.device("emu").load(bundle)(x)
    wanted = model(x).detach().flatten(1)
    errors = (caught.value.outputs.flatten(1) - wanted).square().mean(1)
    returned = np.delete(straying.decibels(wanted.square().mean(1), errors), caught.value.samples)
    assert len(returned) > 128 and returned.min() > straying.WRONG
    with pytest.raises(matloom.MatloomError, match="only the Python driver"):
        build_standalone(bundle, "axi-16x16", {"input": (1, 6, 16)})
