"""What cannot be exported says why, and what the host may then do."""

import dataclasses

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence

import matloom
from matloom.export.lowering.table import LOWERINGS
from matloom.spec.model.graph import FALLBACK
from tests.export.checks import Function, cases, check, device, passes, run


def awkward():
    return nn.Sequential(
        *(nn.Linear(6, 8), Function(lambda x: x.sort(-1).values), nn.Linear(8, 8)),
        *(Function(lambda x: torch.addcmul(x, x, x.tanh().cumprod(-1))), nn.Linear(8, 4)),
    )


def test_every_unsupported_operator_is_listed_with_its_module():
    with pytest.raises(matloom.MatloomError) as refusal:
        matloom.export_model(awkward(), torch.randn(8, 6))
    _, *listed, remedy = str(refusal.value).splitlines()
    assert listed == ["  aten.sort in 1", "  aten.cumprod in 3"]
    assert "host_fallback=True" in remedy


def test_host_fallback():
    bundle = check(awkward(), torch.randn(64, 6), torch.randn(5, 6), host_fallback=True)
    assert passes(bundle)["linear"] == 3
    net = device("emu").load(bundle)
    net(torch.randn(2, 6))
    assert net.stats.host_ops == ["aten.sort", "aten.cumprod"]


def test_host_fallback_can_give_indices():
    def forward(x, table):
        return table(x.argmax(-1)), x.max(-1).indices, x.gather(1, x.topk(2).indices)

    x = torch.stack([torch.randperm(6) for _ in range(5)]).float()
    check(Function(forward, table=nn.Embedding(6, 4)), x, host_fallback=True)


@pytest.mark.parametrize(
    "operator", ["aten.from_file", "aten.relu_", "aten.__class__", "os.system"]
)
def test_a_bundle_can_only_ask_the_host_for_pure_operators(operator):
    x = torch.randn(4, 6)
    graph = matloom.export_model(Function(lambda x: x.cumprod(1)), x, host_fallback=True).graph
    nodes = [
        dataclasses.replace(n, args={**n.args, "operator": operator}) if n.op == FALLBACK else n
        for n in graph.nodes
    ]
    with pytest.raises(matloom.MatloomError, match="not a pure operator"):
        device("emu").load(matloom.Bundle(dataclasses.replace(graph, nodes=tuple(nodes))))(x)


class Counting(nn.Module):
    calls = 0

    def forward(self, x):
        self.calls += 1
        return x * self.calls


def packing(x, lengths, rnn):
    return rnn(pack_padded_sequence(x, lengths))[1]


X = torch.randn(4, 6)


@pytest.mark.parametrize(
    ("model", "calibration", "message"),
    [
        (nn.Linear, X, "Make an instance"),
        (nn.Linear(6, 2).state_dict(), X, "not OrderedDict"),
        (nn.Linear(5, 2), X, r"input of shape \(4, 6\).*cannot be multiplied"),
        (nn.Linear(6, 2), [], "no batch"),
        (nn.Linear(6, 2), X[:0], "no values"),
        (nn.Linear(6, 2), "data.npy", "Cannot read data.npy"),
        (nn.Linear(6, 2), (X, X), "Leave out the labels"),
        (nn.Linear(6, 2), {"input": X.tolist()}, "is a list"),
        (nn.Linear(6, 2), [X, X[:, :5]], "fixes axis 1 of input at 6"),
        (Function(lambda x: None), X, "returns no tensor"),
        (
            Function(lambda x: x if x.sum() > 0 else -x),
            X,
            r"test_refusals.py:\d+: .*\n.*must not branch",
        ),
        (Function(lambda x: x * x.max().item()), X, "Python number"),
        (Function(lambda x: x[x > 0]), X, "depend on an activation"),
        (Function(lambda x: x.argmax(-1)), X, "aten.argmax"),
        (Function(lambda x: x > 0), X, "an output of kind bool"),
        (Function(lambda x: x + torch.randn_like(x)), X, "aten.randn_like"),
        (Function(lambda x: F.dropout(x)), X, "random even in eval mode"),
        (Function(lambda x: torch.fft.rfft(x).angle()), X, "aten.angle"),
        (Function(lambda x, m: x.masked_fill(m, -1e9) * x), (X, X > 0), "not followed by"),
        (Function(lambda x, m: (x + m * -1e9) * x), (X, X > 0), "not followed by"),
        (nn.BatchNorm1d(6, track_running_stats=False), X, "track_running_stats=False"),
        (Function(lambda x: F.batch_norm(x, *torch.ones(2, 6), training=True)), X, "training=self"),
        (Function(packing, rnn=nn.GRU(6, 4)), (X[:, None], torch.tensor([3])), "packs a sequence"),
        (nn.GRU(6, 4), (pack_padded_sequence(X[:, None], [3]),), "is a PackedSequence"),
        (Counting(), X, "state only in buffers of floating point"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_refusals(model, calibration, message, capfd):
    with pytest.raises(matloom.MatloomError, match=message):
        matloom.export_model(model, calibration)
    assert capfd.readouterr() == ("", "")


class Logging(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("last", torch.zeros(6))

    def forward(self, x):
        self.last.copy_(x[0])
        return x * 2


@cases(
    sorted=Function(lambda x: x.sort().values),
    position=Function(lambda x: x.argmax(-1)),
    truth=Function(lambda x: x > 0),
    random=Function(lambda x: x + torch.randn_like(x)),
    both=Function(lambda x: x.sort().values + torch.randn_like(x)),
    spectrum=Function(lambda x: torch.fft.rfft(x).angle()),
    number=Function(lambda x: x * x.max().item()),
    selection=Function(lambda x: x[x > 0]),
    batch_statistics=nn.BatchNorm1d(6, track_running_stats=False),
)
def test_host_fallback_is_advised_just_where_it_works(case):
    with pytest.raises(matloom.MatloomError) as refusal:
        matloom.export_model(case, X)
    if "host_fallback" in str(refusal.value):
        check(case, X, host_fallback=True)
    else:
        with pytest.raises(matloom.MatloomError, match="The host cannot run"):
            matloom.export_model(case, X, host_fallback=True)


def test_a_write_to_a_buffer_that_nothing_reads_is_left_out():
    check(Logging(), X)


def test_a_write_that_only_rare_inputs_make_is_still_state():
    class Peak(Logging):
        def forward(self, x):
            self.last.copy_(torch.maximum(self.last, x[0] - 100))
            return x - self.last

    with pytest.raises(matloom.MatloomError, match=r"a write to .*last") as refusal:
        matloom.export_model(Peak(), X)
    assert "host_fallback" not in str(refusal.value)


def test_a_fault_in_a_lowering_is_a_refusal(monkeypatch):
    monkeypatch.setitem(LOWERINGS, "flip", lambda *_: 1 // 0)
    with pytest.raises(matloom.MatloomError, match=r"aten.flip .*ZeroDivisionError"):
        matloom.export_model(Function(lambda x: x.flip(1)), X)


@cases(
    softmax=nn.Softmax(0),
    log_softmax=lambda x: x + x.log_softmax(-1),
    extreme=lambda x: x.max(0).values,
    total=lambda x: x.sum(0) + x.logsumexp(0),
    running_total=lambda x: x.cumsum(0),
    transposed=lambda x: x.transpose(0, -1) * 2,
    flipped=lambda x: x.flip(0) * 2,
)
def test_a_tensor_with_no_dimensions(case):
    check(case, torch.tensor(1.5))


def test_an_id_outside_the_table_is_refused():
    bundle = matloom.export_model(nn.Embedding(10, 4), torch.tensor([[1, 2, 3]]))
    for bad in (10, -1):
        with pytest.raises(matloom.MatloomError, match=f"Index {bad} is outside"):
            run(bundle, torch.tensor([[bad]]))


def test_values_whose_squares_overflow_are_refused():
    model = nn.Linear(4, 3)
    model.weight.data[0, 0] = 1e30
    with pytest.raises(matloom.MatloomError, match=r"holds a value of \de\+\d\d"):
        matloom.export_model(model, torch.randn(8, 4))
