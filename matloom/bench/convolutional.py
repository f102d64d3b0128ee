"""Well-known convolutional networks, with random weights: cycles depend only on their shapes.

Four have the shapes of MLPerf Tiny's reference models, without their last softmax.
"""

from collections.abc import Callable
from itertools import pairwise

import torch
from torch import nn


def _layer(
    inputs: int, outputs: int, kernel: int = 3, stride: int = 1, groups: int = 1, relu: bool = True
) -> nn.Sequential:
    convolution = nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, groups=groups, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(outputs), *[nn.ReLU()] * relu)


def _separable(inputs: int, outputs: int, stride: int = 1) -> nn.Sequential:
    depthwise = _layer(inputs, inputs, stride=stride, groups=inputs)
    return nn.Sequential(depthwise, _layer(inputs, outputs, kernel=1))


def _classifier(layers: list[nn.Module], channels: int, classes: int) -> nn.Module:
    head = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(channels, classes)
    return nn.Sequential(*layers, *head)


class ResidualBlock(nn.Module):
    def __init__(self, inputs: int, outputs: int, stride: int = 1) -> None:
        super().__init__()
        self.first = _layer(inputs, outputs, stride=stride)
        self.second = _layer(outputs, outputs, relu=False)
        self.shortcut = _layer(inputs, outputs, 1, stride, relu=False) if stride > 1 else None

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        skipped = self.shortcut(x) if self.shortcut else x
        return torch.relu(self.second(self.first(x)) + skipped)


def keyword_spotter() -> nn.Module:
    """DS-CNN, on 49 frames of 10 coefficients."""
    stem = nn.Sequential(nn.Conv2d(1, 64, (10, 4), 2, (5, 1)), nn.BatchNorm2d(64), nn.ReLU())
    return _classifier([stem, *(_separable(64, 64) for _ in range(4))], 64, 12)


def resnet_8() -> nn.Module:
    blocks = ResidualBlock(16, 16), ResidualBlock(16, 32, 2), ResidualBlock(32, 64, 2)
    return _classifier([_layer(3, 16), *blocks], 64, 10)


def mobilenet() -> nn.Module:
    """MobileNetV1 at a quarter of its width."""
    widths = (8, 16, 32, 32, 64, 64, *[128] * 6, 256, 256)
    strides = (1, 2, 1, 2, 1, 2, *[1] * 5, 2, 1)
    blocks = [_separable(*pair, n) for pair, n in zip(pairwise(widths), strides, strict=True)]
    return _classifier([_layer(3, 8, stride=2), *blocks], 256, 2)


def autoencoder() -> nn.Module:
    """The anomaly detector, the one of the four that has no convolution."""
    layers: list[nn.Module] = []
    for inputs, outputs in pairwise((640, *[128] * 4, 8, *[128] * 4)):
        layers += [nn.Linear(inputs, outputs), nn.BatchNorm1d(outputs), nn.ReLU()]
    return nn.Sequential(*layers, nn.Linear(128, 640))


def resnet_18() -> nn.Module:
    layers = [_layer(3, 64, 7, 2), nn.MaxPool2d(3, 2, 1)]
    for inputs, outputs in pairwise((64, 64, 128, 256, 512)):
        layers += [
            ResidualBlock(inputs, outputs, outputs // inputs),
            ResidualBlock(outputs, outputs),
        ]
    return _classifier(layers, 512, 1000)


#: By name: what makes the network, and the shape of one sample.
NETWORKS: dict[str, tuple[Callable[[], nn.Module], tuple[int, ...]]] = {
    "DS-CNN": (keyword_spotter, (1, 49, 10)),
    "ResNet-8": (resnet_8, (3, 32, 32)),
    "MobileNetV1 0.25": (mobilenet, (3, 96, 96)),
    "autoencoder": (autoencoder, (640,)),
    "ResNet-18": (resnet_18, (3, 224, 224)),
}


def settled(model: nn.Module, samples: torch.Tensor) -> nn.Module:
    """Give a model's batch norms the statistics of some samples, as training would have."""
    for module in model.modules():
        if isinstance(module, nn.BatchNorm1d | nn.BatchNorm2d):
            module.momentum = None
            # With half of every ReLU's inputs cut off, a deep random network is chaotic.
            nn.init.uniform_(module.bias, 0.5, 1.5)
    with torch.no_grad():
        model.train()(samples)
    return model.eval()
