"""A norm's bias costs no pass of its own, and `compare` still sees every layer."""

import torch
from torch import nn

import matloom
from tests.export.checks import Function, check, decibels, device, leaves, run


def post_norm_blocks():
    torch.manual_seed(0)
    model = nn.Sequential(*(nn.TransformerEncoderLayer(16, 2, 32, batch_first=True) for _ in "ab"))
    for module in model.modules():
        if isinstance(module, nn.LayerNorm):
            nn.init.uniform_(module.weight, 0.5, 2)
            nn.init.normal_(module.bias)
    return model.eval()


def test_only_the_last_norm_of_a_post_norm_encoder_adds_its_bias_itself():
    model = post_norm_blocks()
    bundle = matloom.export_model(model, torch.randn(32, 6, 16))
    assert [node.module for node in bundle.graph.nodes if node.op == "affine"] == ["1.norm2"]
    x = torch.randn(2, 6, 16)
    found, _ = run(bundle, x)
    assert decibels(*leaves(found), *leaves(model(x))) > 40


def test_layers_whose_bias_moved_are_compared_with_it(tmp_path):
    model = post_norm_blocks()
    matloom.export_model(model, torch.randn(32, 6, 16)).save(tmp_path / "model.loom")
    net = device("emu").load(matloom.load(tmp_path / "model.loom"))
    layers = {each.name: each for each in matloom.compare(model, net, torch.randn(2, 6, 16)).layers}
    for name in ("0.norm1", "0.linear2", "0.norm2", "1.norm1", "1.linear2"):
        assert layers[name].ser > 35, name


def test_a_norm_whose_row_is_also_joined_to_its_result():
    torch.manual_seed(0)
    check(
        Function(lambda x, norm: torch.cat([x, norm(x)], 1), norm=nn.LayerNorm(8)),
        torch.randn(32, 3, 8),
    )
