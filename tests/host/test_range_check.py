"""A call outside the bundle's range warns, and an ordinary one does not."""

import warnings

import pytest
import torch
from torch import nn

import matloom
from matloom import SaturationWarning
from tests.export.checks import TARGETS, Function, cases, decibels, device, leaves
from tests.host import straying

pytestmark = pytest.mark.filterwarnings("error::matloom.SaturationWarning")

#: An answer under this many decibels is wrong, as for `matloom verify`.
WRONG = 20


def accuracy(net, model, *inputs):
    return decibels(*leaves(net(*inputs)), *leaves(model(*inputs)))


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


@pytest.mark.parametrize("target", TARGETS)
@cases(
    pixels=(lambda: nn.Linear(8, 4), positive(8), lambda x: x * 255, "'input' was clipped"),
    zeros_in_a_logarithm=(logarithm, positive(8), lambda x: x * (x > 0.3), "too steep"),
    a_tenth_in_a_cube=(generalized_mean, normal(24, 16), lambda x: x / 10, "square below"),
    outliers_in_a_norm=(
        lambda: Function(nn.functional.normalize),
        positive(16),
        lambda x: x * torch.tensor([10.0] + [1.0] * 15),
        "'inputs_0' was clipped",
    ),
    a_hundredth_in_a_square=(energy, normal(4, 16), lambda x: x / 100, "square below"),
    a_longer_sum=(
        lambda: Function(lambda x: x.sum(1)),
        positive(5, 4),
        lambda x: x.repeat(1, 12, 1),
        "Results inside the model",
    ),
)
def test_a_call_that_goes_wrong_warns_once_at_the_users_line(case, target, tmp_path):
    make, draw, stray, cause = case
    torch.manual_seed(0)
    model = make()
    matloom.export_model(model, draw()).save(tmp_path / "model.loom")
    net = device(target).load(matloom.load(tmp_path / "model.loom"))
    assert accuracy(net, model, draw()) > 30
    with pytest.warns(SaturationWarning, match=cause) as caught:
        assert accuracy(net, model, stray(draw())) < WRONG
    assert [warning.filename for warning in caught] == [__file__]


@cases(
    pixels=(lambda: nn.Linear(8, 4), lambda x: x * 255),
    a_tenth_in_a_cube=(generalized_mean, lambda x: x / 10),
)
def test_calibrating_on_inputs_like_the_call_ends_the_warning(case):
    make, stray = case
    torch.manual_seed(0)
    model = make()
    draw = normal(24, next(model.parameters()).shape[1])
    net = device("emu").load(matloom.export_model(model, stray(draw())))
    assert accuracy(net, model, stray(draw())) > 30


@cases(
    small_beside_a_bias=(lambda: nn.Linear(8, 4), lambda x: x / 1000),
    clipped_where_tanh_is_flat=(nn.Tanh, lambda x: x * 50),
    padded_with_zeros=(lambda: nn.LayerNorm(8), lambda x: nn.functional.pad(x, (0, 0, 0, 40))),
)
def test_an_unusual_input_that_is_answered_rightly_does_not_warn(case):
    make, stray = case
    torch.manual_seed(0)
    model = make()
    net = device("emu").load(matloom.export_model(model, torch.randn(32, 6, 8)))
    assert accuracy(net, model, stray(torch.randn(8, 6, 8))) > 30


@pytest.mark.parametrize("width", [16, 24, 64])
def test_a_norm_of_equal_values_is_zero(width):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Tanh(), nn.LayerNorm(width))
    net = device("emu").load(matloom.export_model(model, torch.rand(64, width)))
    with warnings.catch_warnings(action="ignore"):
        assert not net(torch.rand(40, 1).expand(40, width)).any()


def test_the_one_input_of_two_that_strayed_is_named():
    class Similarity(nn.Module):
        def forward(self, query, key):
            return nn.functional.cosine_similarity(query, key)

    torch.manual_seed(0)
    query, key = torch.randn(2, 64, 16)
    net = device("emu").load(matloom.export_model(Similarity(), (query, key)))
    with pytest.warns(SaturationWarning, match="The input 'key'"):
        assert accuracy(net, Similarity(), query, key / 3000) < WRONG


def test_silence_in_the_logarithm_of_a_large_spectrogram_warns():
    torch.manual_seed(0)
    model, spectrogram = logarithm(), torch.rand(2, 80, 400) + 0.05
    net = device("emu").load(matloom.export_model(model, spectrogram))
    spectrogram[..., 300:] = 0
    with pytest.warns(SaturationWarning, match="too steep"):
        assert accuracy(net, model, spectrogram) < WRONG


def test_a_model_too_large_for_trials_warns_of_an_input_that_its_steps_cannot_hold():
    torch.manual_seed(0)
    model = nn.Sequential(*(nn.Conv2d(8, 8, 3, padding=1, bias=False) for _ in range(4)))
    bundle = matloom.export_model(model, x := torch.randn(1, 8, 64, 64))
    assert not bundle.graph.ranges.inputs
    net = device("emu").load(bundle)
    assert accuracy(net, model, x / 10) > 30
    with pytest.warns(SaturationWarning, match="too small for the bundle's step"):
        assert accuracy(net, model, x / 500) < WRONG


def test_the_command_warns_once(cli, tmp_path):
    torch.manual_seed(0)
    matloom.export_model(nn.Linear(2, 1), torch.rand(32, 2)).save(tmp_path / "model.loom")
    (tmp_path / "pixels.csv").write_text("255,128\n3,40\n")
    with warnings.catch_warnings(action="default"):
        result = cli(
            "run", tmp_path / "model.loom", tmp_path / "pixels.csv", "-o", tmp_path / "y.npy"
        )
    assert result.status == 0
    assert result.err.count("warning") == 1 and "was clipped" in result.err


@pytest.mark.parametrize(
    "seeds",
    [
        (*range(8), 52, 93, 188, 189, 199, 238),
        pytest.param(range(8, 400), marks=pytest.mark.slow),
    ],
    ids=["few", "many"],
)
def test_random_models_are_never_wrong_in_silence(seeds):
    calls = [call for seed in seeds for call in straying.calls(seed)]
    wrong = [call for call in calls if call.decibels < WRONG]
    assert len(wrong) > len(calls) / 10
    assert [call for call in wrong if not call.warning] == []
    ordinary = [call for call in calls if call.change is None and call.decibels > 30]
    assert [call for call in ordinary if call.warning] == []
