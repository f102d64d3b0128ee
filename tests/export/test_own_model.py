"""A bundle is the user's own object, called as the user calls it."""

import collections
import copy

import numpy as np
import pytest
import torch
from torch import nn

import matloom
from tests.export.checks import Function, cases, check, decibels, device, leaves


def loaded(bundle):
    return device("emu").load(bundle)


def hooked(register):
    model = nn.Sequential(nn.Linear(6, 8), nn.ReLU(), nn.Linear(8, 4))
    register(model)
    return model


def rescale(_, args):
    return tuple((x - 3) / 2 for x in args)


@cases(
    before_the_root=lambda m: m.register_forward_pre_hook(rescale),
    with_keywords=lambda m: m.register_forward_pre_hook(
        lambda _, args, kwargs: (rescale(_, args), kwargs), with_kwargs=True
    ),
    after_the_root=lambda m: m.register_forward_hook(lambda _, args, y: y + args[0][:, :4]),
    before_a_layer=lambda m: m[2].register_forward_pre_hook(rescale),
    that_reads_the_model=lambda m: m[0].register_forward_hook(lambda _, x, y: y * m[2].bias[0]),
)
def test_hooks_are_part_of_the_model(case):
    model, x = hooked(case), torch.randn(5, 6)
    bundle = check(model, torch.randn(64, 6), x)
    assert matloom.compare(model, loaded(bundle), x).passed


def test_compare_fails_a_bundle_that_lacks_the_models_hook():
    model, x = hooked(id), torch.randn(16, 6)
    net = loaded(matloom.export_model(model, x))
    model.register_forward_pre_hook(rescale)
    assert not matloom.compare(model, net, x).passed


def test_a_keyword_that_would_skip_a_hook_is_refused():
    model, x = hooked(lambda m: m.register_forward_pre_hook(rescale)), torch.randn(16, 6)
    with pytest.raises(matloom.MatloomError, match="by position"):
        loaded(matloom.export_model(model, x))(input=x)


class Remembering(nn.Module):
    """A layer, and a step before it that may read and write the model's attributes."""

    def __init__(self, step):
        super().__init__()
        self.step, self.layer = step, nn.Linear(6, 4)
        self.previous, self.frames, self.calls = torch.zeros(8, 6), collections.deque(maxlen=2), 0
        self.register_buffer("mean", torch.zeros(6))

    def forward(self, x):
        return self.layer(self.step(self, x))


def previous(model, x):
    joined = torch.cat([model.previous[:, 3:], x[:, :3]], 1)
    model.previous = x
    return joined


def frames(model, x):
    model.frames.append(x)
    return sum(model.frames)


def mean(model, x):
    model.mean.mul_(0.9).add_(x.mean(0), alpha=0.1)
    return x - model.mean


def calls(model, x):
    model.calls += 1
    return x if model.calls < 1000 else -x


@pytest.mark.parametrize("step", [previous, frames, calls])
def test_hidden_state_is_refused_by_name_and_left_as_it_began(step):
    model = Remembering(step)
    with pytest.raises(matloom.MatloomError, match=f"earlier calls, which change {step.__name__}"):
        matloom.export_model(model, torch.randn(8, 6))
    assert model.training and not model.frames and not model.calls
    assert not model.previous.any() and not model.mean.any()


def test_state_in_a_buffer_is_exported_and_left_as_it_began():
    model = Remembering(mean)
    assert matloom.export_model(model, list(torch.randn(5, 8, 6))).graph.keeps_state
    assert model.training and not model.mean.any()


def test_the_remedy_for_hidden_state_works():
    def forward(x, previous, layer):
        return layer(torch.cat([previous[:, 3:], x[:, :3]], 1)), x

    check(Function(forward, layer=nn.Linear(6, 4)), (torch.randn(8, 6), torch.randn(8, 6)))


def test_a_model_may_store_what_it_never_reads():
    def step(model, x):
        model.previous = x
        return x

    model = Remembering(step)
    bundle = matloom.export_model(model, torch.randn(8, 6))
    assert matloom.compare(model, loaded(bundle), torch.randn(8, 6)).passed
    assert not model.previous.any()


def test_compare_fails_a_model_that_has_gained_hidden_state():
    model, x = Remembering(lambda _, x: x), torch.randn(8, 6)
    net = loaded(matloom.export_model(model, x))
    model.step = frames
    comparison = matloom.compare(model, net, x)
    assert not comparison.passed and "frames" in str(comparison)


def test_a_model_that_asks_whether_two_arguments_are_one():
    model = Function(lambda a, b: a * 2 if a is b else a - b)
    a, b = torch.randn(2, 8, 6)
    net = loaded(check(model, (a, b)))
    with pytest.raises(matloom.MatloomError, match="same"):
        net(a, a)


Pair = collections.namedtuple("Pair", "left right")


@cases(
    state_of_an_lstm=(
        nn.LSTM(6, 4, batch_first=True),
        lambda n: (torch.randn(n, 3, 6), (torch.randn(1, n, 4), torch.randn(1, n, 4))),
    ),
    list=(Function(lambda xs: xs[0] - 2 * xs[1]), lambda n: (list(torch.randn(2, n, 6)),)),
    named_tuple=(Function(lambda p: p.left * p.right), lambda n: (Pair(*torch.randn(2, n, 6)),)),
    deep=(
        Function(lambda x, more: x + more["gain"] * more["parts"][1][0]),
        lambda n: (torch.randn(n, 6), {"gain": 3, "parts": [None, (torch.randn(n, 6),)]}),
    ),
)
def test_nested_arguments(case, tmp_path):
    model, arguments = case
    check(model, arguments(16), db=33).save(tmp_path / "m.loom")
    net, args = loaded(matloom.load(tmp_path / "m.loom")), arguments(3)
    for found, right in zip(leaves(net(*args)), leaves(model(*args)), strict=True):
        assert decibels(found, right) > 30
    assert matloom.compare(model, net, args, tolerance=28).passed


def test_a_missing_part_of_a_nested_argument_is_named():
    model = Function(lambda xs: xs[0] - xs[1])
    x = torch.randn(4, 6)
    net = loaded(matloom.export_model(model, ([x, 2 * x],)))
    for wrong in ([x], [x, x, x]):
        with pytest.raises(matloom.MatloomError, match=r"inputs_0\.[12]"):
            net(wrong)


def test_export_and_compare_leave_the_model_as_it_was():
    model = nn.Sequential(nn.Linear(6, 8), nn.BatchNorm1d(8), nn.Dropout(), nn.Linear(8, 4))
    model[3].eval()
    before, x = copy.deepcopy(model.state_dict()), torch.randn(8, 6)
    given = x.clone()
    matloom.compare(model, loaded(matloom.export_model(model, x)), x)
    assert [module.training for module in model] == [True, True, True, False]
    assert not any(module._forward_hooks for module in model.modules())
    for name, tensor in model.state_dict().items():
        np.testing.assert_array_equal(tensor, before[name])
    assert torch.equal(x, given)
