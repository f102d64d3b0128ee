"""Networks of YOLOv8's and U-Net's shapes, with random weights, and the endings that they have."""

import numpy as np
import torch
from PIL import Image
from sklearn.datasets import load_sample_images
from torch import nn
from torch.nn import functional


def unit(inputs, outputs, kernel=1, stride=1):
    convolution = nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(outputs), nn.SiLU())


class Stage(nn.Module):
    """Half of the channels pass through some blocks, and the result of each block is kept."""

    def __init__(self, inputs, outputs, depth=1, adds=False):
        super().__init__()
        half, self.adds = outputs // 2, adds
        self.before, self.after = unit(inputs, outputs), unit((2 + depth) * half, outputs)
        pairs = (nn.Sequential(unit(half, half, 3), unit(half, half, 3)) for _ in range(depth))
        self.blocks = nn.ModuleList(pairs)

    def forward(self, x):
        parts = list(self.before(x).chunk(2, 1))
        for block in self.blocks:
            parts.append(parts[-1] + block(parts[-1]) if self.adds else block(parts[-1]))
        return self.after(torch.cat(parts, 1))


class Pyramid(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.before, self.after = unit(width, width // 2), unit(2 * width, width)

    def forward(self, x):
        parts = [self.before(x)]
        for _ in range(3):
            parts.append(functional.max_pool2d(parts[-1], 5, 1, 2))
        return self.after(torch.cat(parts, 1))


class Head(nn.Module):
    """Gives [samples, 4 + classes, places]: a box's centre and size in pixels, and its scores."""

    def __init__(self, widths, strides, classes, bins=16):
        super().__init__()
        self.strides, self.bins = strides, bins

        def branch(width, inner, outputs):
            layers = unit(width, inner, 3), unit(inner, inner, 3), nn.Conv2d(inner, outputs, 1)
            return nn.Sequential(*layers)

        inner = max(widths[0], classes)
        self.sides = nn.ModuleList(branch(width, 4 * bins, 4 * bins) for width in widths)
        self.scores = nn.ModuleList(branch(width, inner, classes) for width in widths)
        for each in self.scores:  # As after training, few places score high.
            nn.init.normal_(each[-1].weight, std=2 / inner**0.5)
            nn.init.constant_(each[-1].bias, -4)

    def forward(self, maps):
        def joined(branches):
            return torch.cat([f(x).flatten(2) for f, x in zip(branches, maps, strict=True)], 2)

        centres, strides = [], []
        for x, stride in zip(maps, self.strides, strict=True):
            rows, columns = (torch.arange(size) + 0.5 for size in x.shape[2:])
            centres.append(torch.stack(torch.meshgrid(columns, rows, indexing="xy")).flatten(1))
            strides.append(torch.full_like(centres[-1][:1], stride))
        shares = joined(self.sides).unflatten(1, (4, self.bins)).transpose(1, 2).softmax(1)
        sides = functional.conv2d(shares, torch.arange(self.bins).float().view(1, -1, 1, 1))[:, 0]
        first, last = torch.cat(centres, 1) - sides[:, :2], torch.cat(centres, 1) + sides[:, 2:]
        boxes = torch.cat([(first + last) / 2, last - first], 1) * torch.cat(strides, 1)
        return torch.cat([boxes, joined(self.scores).sigmoid()], 1)


class Yolo(nn.Module):
    """The shape of YOLOv8n: 3.2 million weights, and 1.1 GMAC at 320 by 320."""

    def __init__(self, classes=80):
        super().__init__()
        self.to_8 = nn.Sequential(
            *(unit(3, 16, 3, 2), unit(16, 32, 3, 2), Stage(32, 32, 1, True)),
            *(unit(32, 64, 3, 2), Stage(64, 64, 2, True)),
        )
        self.to_16 = nn.Sequential(unit(64, 128, 3, 2), Stage(128, 128, 2, True))
        self.to_32 = nn.Sequential(unit(128, 256, 3, 2), Stage(256, 256, 1, True), Pyramid(256))
        self.up_16, self.up_8 = Stage(384, 128), Stage(192, 64)
        self.from_8, self.down_16 = unit(64, 64, 3, 2), Stage(192, 128)
        self.from_16, self.down_32 = unit(128, 128, 3, 2), Stage(384, 256)
        self.head = Head((64, 128, 256), (8, 16, 32), classes)

    def forward(self, x):
        large = self.to_32(middle := self.to_16(small := self.to_8(x)))
        middle = self.up_16(torch.cat([functional.interpolate(large, scale_factor=2), middle], 1))
        small = self.up_8(torch.cat([functional.interpolate(middle, scale_factor=2), small], 1))
        middle = self.down_16(torch.cat([self.from_8(small), middle], 1))
        large = self.down_32(torch.cat([self.from_16(middle), large], 1))
        return self.head([small, middle, large])


class TinyYolo(nn.Module):
    """One scale, and three classes."""

    def __init__(self):
        super().__init__()
        self.body, self.head = unit(3, 8, 3, 8), Head((8,), (8,), 3, bins=4)
        nn.init.constant_(self.head.scores[0][-1].bias, -0.5)

    def forward(self, x):
        return self.head([self.body(x)])


class UNet(nn.Module):
    def __init__(self, classes, width=4):
        super().__init__()
        self.first, self.down = unit(3, width, 3), unit(width, 2 * width, 3)
        self.up = nn.ConvTranspose2d(2 * width, width, 2, 2)
        self.last = nn.Sequential(unit(2 * width, width, 3), nn.Conv2d(width, classes, 1))

    def forward(self, x):
        x = self.first(x)
        return self.last(torch.cat([x, self.up(self.down(functional.max_pool2d(x, 2)))], 1))


def settled(model, pictures):
    """Give the norms the statistics of some pictures, as training would."""
    for module in model.modules():
        if isinstance(module, nn.BatchNorm2d):
            module.momentum = None
    with torch.no_grad():
        model.train()(pictures)
    return model.eval()


def crops(count, side, seed):
    """Return random parts of scikit-learn's two photographs, as a batch of pixels of 0 to 1."""
    random, photographs, found = np.random.default_rng(seed), load_sample_images().images, []
    for number in range(count):
        size = random.integers(200, 420)
        top, left = random.integers(427 - size), random.integers(640 - size)
        part = photographs[number % 2][top : top + size, left : left + size]
        found.append(np.asarray(Image.fromarray(part).resize((side, side))))
    return torch.tensor(np.stack(found)).permute(0, 3, 1, 2).contiguous() / 255
