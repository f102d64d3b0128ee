"""A bundle keeps each condition on sizes that decides the model's path, and no other."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import matloom
from tests.export.checks import Function, assert_close, cases, check, device


def branching(test):
    def forward(x, a, b):
        return a(x) if test(x) else b(x)

    return Function(forward, a=nn.Linear(6, 4), b=nn.Linear(6, 4))


def sequences(length, samples=4):
    return torch.randn(samples, length, 6)


@cases(
    odd=(lambda x: x.size(1) % 2, 13, 15, 12, "% 2"),
    remainder=(lambda x: x.size(1) % 2 == 1, 11, 21, 12, "% 2"),
    short=(lambda x: x.size(1) < 32, 12, 31, 40, "31"),
    long=(lambda x: x.size(1) > 8, 12, 9, 8, "9"),
    far=(lambda x: x.size(1) < 1000, 12, 40, 1000, "999"),
    one_size=(lambda x: x.size(1) != 7, 12, 8, 7, "7"),
    one=(lambda x: x.size(1) > 1, 12, 2, 1, "2"),
    product=(lambda x: x.numel() < 400, 12, 16, 17, "400"),
    two_sizes=(lambda x: x.size(1) > len(x), 12, 5, 3, "shape"),
    in_a_set=(lambda x: x.size(1) not in (5, 20), 12, 6, 20, "20"),
)
def test_a_call_that_takes_the_other_branch_is_refused(case, tmp_path):
    test, calibrated, alike, other, named = case
    model = branching(test)
    matloom.export_model(model, sequences(calibrated)).save(tmp_path / "m.loom")
    bundle = matloom.load(tmp_path / "m.loom")
    assert_close(bundle, model, sequences(alike) / 2)
    with pytest.raises(matloom.MatloomError, match=named):
        device("emu").load(bundle)(sequences(other))


def test_a_condition_on_the_batch_is_checked_on_the_whole_call():
    model = branching(lambda x: len(x) < 100)
    net = device("emu").load(check(model, sequences(3, samples=8), sequences(3, samples=20) / 2))
    with pytest.raises(matloom.MatloomError, match="99"):
        net(sequences(3, samples=5000))


def test_a_branch_on_the_rank_is_kept():
    model = branching(lambda x: x.dim() == 3)
    with pytest.raises(matloom.MatloomError):
        device("emu").load(check(model, sequences(5)))(torch.randn(4, 6))


def test_a_branch_that_changes_nothing_refuses_nothing():
    model = Function(lambda x, a: a(x) if x.size(1) % 2 else a(2 * x / 2), a=nn.Linear(6, 4))
    check(model, sequences(13), sequences(12) / 2)


def test_a_limit_between_equal_ways_moves_as_far_as_it_was_tried():
    def in_halves_if_long(x, a):
        return a(x) if x.size(1) <= 16 else torch.cat([a(x[:, :8]), a(x[:, 8:])], 1)

    model = Function(in_halves_if_long, a=nn.Linear(6, 4))
    bundle = check(model, sequences(12), sequences(17) / 2, sequences(300) / 2)
    with pytest.raises(matloom.MatloomError, match="at most 300"):
        device("emu").load(bundle)(sequences(301))


@cases(
    late=(lambda x: x[:, :512].mean(1), 600),
    soon=(lambda x: x[:, :40].mean(1), 41),
    asked=(lambda x: x.mean(1) * (2 if x.size(1) == 77 else 1), 77),
)
def test_a_branch_that_is_equal_only_at_first_is_refused_where_it_differs(case):
    other, length = case
    model = Function(lambda x, a: a(x.mean(1) if x.size(1) <= 16 else other(x)), a=nn.Linear(6, 4))
    with pytest.raises(matloom.MatloomError, match="length"):
        device("emu").load(check(model, sequences(12)))(sequences(length))


def test_pytorchs_own_choice_between_equal_ways_refuses_nothing():
    model = Function(lambda x, centres: torch.cdist(x, centres), centres=torch.randn(5, 6))
    x = torch.randn(64, 6)
    check(model, x, x[:1], x[:26], x)


class Cropping(nn.Module):
    def __init__(self):
        super().__init__()
        self.down, self.up = nn.Conv2d(2, 4, 3, 2, 1), nn.ConvTranspose2d(4, 2, 2, 2)

    def forward(self, x):
        u = self.up(F.relu(self.down(x)))
        if u.shape != x.shape:
            u = u[..., : x.shape[2], : x.shape[3]]
        return u + x


def test_calibration_batches_may_take_paths_of_which_one_covers_both():
    batches = [torch.randn(2, 2, 16, 16), torch.randn(2, 2, 13, 20)]
    check(Cropping(), batches, *batches)


def test_calibration_batches_that_take_two_paths_are_refused_and_the_remedy_works():
    model, batches = branching(lambda x: x.size(1) % 2), [sequences(12), sequences(13)]
    with pytest.raises(matloom.MatloomError, match=r"one path for.*% 2.*a bundle for each"):
        matloom.export_model(model, batches)
    for batch in batches:
        check(model, batch)


def test_a_branch_on_a_setting_is_fixed_at_export():
    class Detector(torch.nn.Module):
        def forward(self, x, rate):
            return x[:, ::2] if rate == 16_000 else x[:, :3]

    x = torch.arange(12.0).reshape(2, 6)
    with matloom.connect("emu") as emulator:
        net = emulator.load(matloom.export_model(Detector(), (x, torch.tensor(16_000))))
        assert net(x, torch.tensor(16_000)).equal(x[:, ::2]) and net(x).equal(x[:, ::2])
        with pytest.raises(matloom.MatloomError, match="exported with rate=16000"):
            net(x, torch.tensor(8000))
