"""Each way of writing attention, on other batch sizes and lengths than the calibration's."""

import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import matloom
from matloom.spec.model.evaluate import evaluate
from matloom.spec.model.expansion import expanded
from tests.export.checks import Function, check, decibels, device, passes, run

WIDTH, HEADS = 16, 4


def padding(batch, length):
    """True where a sample has ended. The first sample is full."""
    lengths = torch.cat([torch.tensor([length]), torch.randint(1, length + 1, (batch - 1,))])
    return torch.arange(length) >= lengths[:, None]


def causal(length):
    return nn.Transformer.generate_square_subsequent_mask(length)


def check_sizes(model, make, **settings):
    """`make(batch, length)` gives the arguments."""
    calibration = [make(6, 7), make(4, 9)]
    return check(model, calibration, make(2, 12), make(1, 1), db=30, **settings)


@pytest.mark.parametrize("batch_first", [True, False])
def test_multihead_cross_attention_with_padding(batch_first):
    def make(batch, length):
        query, memory = torch.randn(batch, length + 4, WIDTH), torch.randn(batch, length, 12)
        if not batch_first:
            query, memory = query.transpose(0, 1), memory.transpose(0, 1)
        return dict(query=query, key=memory, value=memory, key_padding_mask=padding(batch, length))

    model = nn.MultiheadAttention(WIDTH, HEADS, kdim=12, vdim=12, batch_first=batch_first)
    graph = check_sizes(model, make).graph
    assert [spec.batch_axis for spec in graph.inputs] == [1 - batch_first] * 3 + [0]
    assert graph.output_batch_axes == (1 - batch_first, 0)


@pytest.mark.parametrize("norm_first", [True, False])
def test_encoder_with_a_mask_and_no_is_causal(norm_first):
    layer = nn.TransformerEncoderLayer(WIDTH, HEADS, 24, batch_first=True, norm_first=norm_first)
    model = nn.TransformerEncoder(layer, 1, nn.LayerNorm(WIDTH), enable_nested_tensor=False)
    check_sizes(model, lambda batch, n: (torch.randn(batch, n, WIDTH), causal(n)))


def test_decoder_with_a_mask_of_the_same_size_as_the_batch():
    model = nn.TransformerDecoder(nn.TransformerDecoderLayer(WIDTH, HEADS, 24), 1)
    calibration = torch.randn(4, 4, WIDTH), torch.randn(4, 4, WIDTH), causal(4)
    unseen = torch.randn(3, 2, WIDTH), torch.randn(6, 2, WIDTH), causal(3)
    check(model, calibration, unseen, db=30)


def test_whole_transformer():
    def make(batch, length):
        return {
            "src": torch.randn(batch, length, WIDTH),
            "tgt": torch.randn(batch, length + 1, WIDTH),
            "tgt_mask": causal(length + 1).isinf(),
            "src_key_padding_mask": (pad := padding(batch, length)),
            "memory_key_padding_mask": pad,
        }

    check_sizes(nn.Transformer(WIDTH, HEADS, 1, 1, 24, activation="gelu", batch_first=True), make)


def spelled_out(q, k, v, keep, fill=-math.inf):
    scores = q @ k.transpose(-2, -1) / math.sqrt(q.size(-1))
    return scores.masked_fill(keep == 0, fill).softmax(-1) @ v


def with_einsum(q, k, v, keep):
    scores = torch.einsum("bhid,bhjd->bhij", q * q.shape[-1] ** -0.5, k)
    scores += (1.0 - keep.float()) * -10000.0
    return torch.einsum("bhij,bhjd->bhid", F.softmax(scores, dim=-1), v)


def with_merged_heads(q, k, v, keep):
    batch, heads, length, _ = q.shape
    scores = torch.bmm(q.flatten(0, 1), k.flatten(0, 1).mT).view(batch, heads, length, length)
    scores = torch.where(keep, scores, torch.finfo(scores.dtype).min).clamp(min=-3e38)
    return torch.bmm(scores.view(-1, length, length).softmax(-1), v.flatten(0, 1)).view(q.shape)


def with_own_triangle(q, k, v, keep):
    length = q.shape[2]
    return spelled_out(q, k, v, torch.tril(torch.ones(length, length)) * keep, -1e9)


def with_distances(q, k, v, keep):
    position = torch.arange(q.shape[2])
    bias = -(position[:, None] - position).abs() * 0.5 ** torch.arange(1, HEADS + 1)[:, None, None]
    return F.scaled_dot_product_attention(q, k, v, bias.masked_fill(~keep, -math.inf))


def grouped(q, k, v, keep):
    return F.scaled_dot_product_attention(q, k[:, :2], v[:, :2], is_causal=True, enable_gqa=True)


@pytest.mark.parametrize(
    "attend",
    [
        *(F.scaled_dot_product_attention, spelled_out, with_einsum, with_merged_heads),
        *(with_own_triangle, with_distances, grouped),
    ],
)
def test_spellings(attend):
    def forward(x, keep, qkv):
        q, k, v = qkv(x).view(x.shape[0], x.shape[1], 3, HEADS, -1).permute(2, 0, 3, 1, 4)
        return attend(q, k, v, keep[:, None, None, :]).transpose(1, 2).flatten(2)

    model = Function(forward, qkv=nn.Linear(WIDTH, 3 * WIDTH))
    bundle = check_sizes(model, lambda b, n: (2 * torch.randn(b, n, WIDTH), ~padding(b, n)))
    assert passes(bundle) == dict(linear=1, matmul=2, softmax=1) | (
        {"add": 1} if attend is with_distances else {}
    )


def test_a_padding_mask_crosses_the_link_once_for_each_sample():
    def forward(x, mask):
        square = mask[:, None, :].expand(-1, x.shape[1], -1)
        return spelled_out(x, x, x, square)

    batch = torch.randn(3, 5, 8), (~padding(3, 5)).long()
    graph = check(forward, batch).graph
    shapes = {}
    inputs = {spec.name: x.numpy() for spec, x in zip(graph.inputs, batch, strict=True)}
    evaluate(graph, inputs, lambda n, x, _: shapes.update({n.name: np.shape(x)}))
    (keep,) = (node.args["keep"] for node in expanded(graph).nodes if node.op == "softmax")
    assert shapes[keep.name] == (3, 1, 5)


@pytest.mark.parametrize("removed", [None, -math.inf, -1e9, torch.finfo(torch.float32).min])
def test_a_mask_does_not_leak(removed):
    scores = torch.randn(4, 6)
    scores[:, 2] += 30
    keep = torch.arange(6).expand(4, 6) != 2
    if removed is None:
        model, mask = Function(lambda x, keep: x.masked_fill(~keep, -math.inf).softmax(-1)), keep
    else:
        model, mask = (
            Function(lambda x, bias: (x + bias).softmax(-1)),
            torch.where(keep, 0, removed),
        )
    assert not run(check(model, (scores, mask), db=45), (scores, mask))[0][:, 2].any()


def test_rows_that_a_finite_mask_removes_attend_evenly_as_in_torch():
    def forward(x, keep):
        return spelled_out(x, x, x, keep[:, :, None] & keep[:, None, :], -1e9)

    check_sizes(Function(forward), lambda b, n: (torch.randn(b, n, 8), ~padding(b, n)))


def test_a_mask_that_turns_out_to_hold_a_bias_is_refused():
    x = torch.randn(2, 4, 8)
    model = Function(lambda x, mask: F.scaled_dot_product_attention(x, x, x, mask))
    bundle = matloom.export_model(model, (x, causal(4)))
    with pytest.raises(matloom.MatloomError, match="adds a bias"):
        run(bundle, (x, causal(4) + torch.eye(4)))
    with pytest.raises(matloom.MatloomError, match="NaN"):
        run(bundle, (x, causal(4) * 0))


@pytest.mark.parametrize("spread", [0.05, 100])
def test_softmax_keeps_the_winner(spread):
    logits = torch.stack([torch.randperm(10) for _ in range(50)]) * spread / 10
    found, _ = run(check(nn.Softmax(-1), logits, db=55), logits)
    assert (found.argmax(-1) == logits.argmax(-1).numpy()).all()


def masked_mean(x, mask):
    weights = mask.unsqueeze(-1).expand(x.size()).float()
    return torch.sum(x * weights, 1) / torch.clamp(weights.sum(1), min=1e-9)


def filled_mean(x, mask):
    return x.masked_fill(~mask.bool()[..., None], 0).sum(1) / mask.sum(1, keepdim=True)


@pytest.mark.parametrize("pool", [masked_mean, filled_mean])
def test_a_masked_mean_suits_any_length_and_ignores_padding(pool):
    def make(batch, length):
        return torch.randn(batch, length, 8) + 1, (~padding(batch, length)).long()

    bundle = check(pool, make(8, 6), make(3, 300), make(2, 1), db=50)
    assert passes(bundle) == {"matmul": 1}
    x, mask = make(1, 7)
    padded = torch.cat([x, torch.randn(1, 5, 8)], 1), F.pad(mask, (0, 5))
    assert (run(bundle, (x, mask))[0] == run(bundle, padded)[0]).all()


def test_a_mean_suits_any_length():
    sizes = [torch.randn(2, length, 8) + 1 for length in (20, 1, 700)]
    check(lambda x: x.mean(1) + x.sum(1) / x.shape[1] + x[:, 0], *sizes, db=50)


class Sinusoidal(nn.Module):
    """Positions computed in forward, and others stored for the longest context."""

    def __init__(self):
        super().__init__()
        self.tokens, self.learned = nn.Embedding(30, 8), nn.Parameter(torch.randn(1, 24, 8))
        self.register_buffer("triangle", torch.tril(torch.ones(24, 24)))

    def forward(self, ids):
        length = ids.size(1)
        angles = torch.arange(length)[:, None] * torch.exp(torch.arange(0, 8, 2) * -1.15)
        table = torch.zeros(length, 8)
        table[:, 0::2], table[:, 1::2] = angles.sin(), angles.cos()
        x = self.tokens(ids) * math.sqrt(8) + table + self.learned[:, :length]
        return spelled_out(x / 4, x / 4, x, self.triangle[:length, :length])


def test_positions_from_one_sample_serve_every_length_up_to_the_context():
    ids = [torch.randint(30, shape) for shape in ((1, 5), (3, 24), (2, 1))]
    assert check(Sinusoidal(), *ids).graph.limits == {"batch": (1, None), "length": (1, 24)}


def test_outlier_channels_leave_the_others_their_precision():
    def forward(x, first, second):
        x = first(x)
        return F.rms_norm(x + second(F.rms_norm(x, (32,))), (32,))

    model = Function(forward, first=nn.Linear(32, 32, bias=False), second=nn.Linear(32, 32))
    model.first.weight.data = torch.eye(32)
    x = torch.randn(8, 16, 32)
    x[:, 0, 5] = 3000  # as language models have on their first token
    found, _ = run(matloom.export_model(model, x), x)
    assert decibels(found[:, 1:], model(x)[:, 1:].detach().numpy()) > 28


class LoudKeys(nn.Module):
    """All keys share a large part, as those of wav2vec2's last block do."""

    def __init__(self, shows_keys=False):
        super().__init__()
        self.query, self.key = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH)
        self.query.weight.data *= 4
        self.key.bias.data += 3000
        self.shows_keys = shows_keys

    def forward(self, x):
        parts = self.query(x), self.key(x), x
        heads = [part.unflatten(-1, (HEADS, -1)).transpose(1, 2) for part in parts]
        result = F.scaled_dot_product_attention(*heads)
        return (result, parts[1]) if self.shows_keys else result


def test_what_all_keys_share_costs_the_scores_no_bits():
    torch.manual_seed(0)
    model, x = LoudKeys(), torch.randn(3, 9, WIDTH)
    bundle = matloom.export_model(model, torch.randn(16, 9, WIDTH))
    net = device("emu").load(bundle)
    assert decibels(net(x), model(x).detach().numpy()) > 35 and not bundle.repairs
    assert matloom.compare(model, net, x).passed
    assert "key" in [layer.module for layer in bundle.graph.layers]


def test_keys_that_are_also_an_output_keep_their_mean():
    torch.manual_seed(0)
    model, x = LoudKeys(shows_keys=True), torch.randn(16, 9, WIDTH)
    model.key.bias.data -= 2950
    (_, keys), _ = run(matloom.export_model(model, x), x[:2])
    assert decibels(keys, model(x[:2])[1].detach().numpy()) > 40


def test_a_softmax_over_the_queries_leaves_the_keys_as_they_are():
    def pooled(x, query, key):
        return (query(x) @ key(x[:, :4]).mT).softmax(1).mT @ x

    torch.manual_seed(0)
    query, key, x = nn.Linear(8, 8), nn.Linear(8, 8), torch.randn(4, 1024, 8)
    query.weight.data *= 0.08
    query.bias.data += 3
    key.bias.data += 3
    model = Function(pooled, query=query, key=key)
    found = device("emu").load(matloom.export_model(model, x))(x)
    assert decibels(found, model(x).detach().numpy()) > 35
