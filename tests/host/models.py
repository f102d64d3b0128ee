"""Integer graphs in the shapes of real models, for tests of cycles. Their numbers mean nothing."""

import numpy as np

from tests.host.graphs import Builder


class Shapes(Builder):
    """A builder that does not search for good scales, since cycles do not depend on them."""

    def scaled(self, op, cols, **args):
        channels = 1 if op == "matmul" else cols
        multiplier = self.rng.integers(1 << 14, 1 << 15, channels)
        return self.node(op, **args, multiplier=multiplier, shift=np.array([26]))

    def pick(self, *choices):
        return choices[0]

    def layer_norm(self, x):
        """As the exporter writes it: a layer of one column finds the mean to take off."""
        return self.normalize(self.binary(x, self.linear(x, 1), "add"))

    def encoder_block(self, x, heads):
        """A block of BERT: attention, then a feed-forward layer four times as wide."""
        width = self.shape(x)[-1]
        attended = self.linear(self.attention(x, heads, width // heads, late=True), width)
        x = self.layer_norm(self.binary(x, attended, "add"))
        fed = self.linear(self.table(self.linear(x, 4 * width)), width)
        return self.layer_norm(self.binary(x, fed, "add"))


def mlp(rows, *widths):
    b = Shapes(0)
    x = b.input(rows, widths[0])
    for index, cols in enumerate(widths[1:]):
        x = b.linear(b.table(x) if index else x, cols)
    return b.finish(x)


def transformer_block(tokens, width, heads):
    b = Shapes(0)
    return b.finish(b.encoder_block(b.input(1, tokens, width), heads))


def long_attention(tokens, late, heads=1):
    """Heads of the size that Whisper's are. An older bundle does not divide `late`."""
    b = Shapes(0)
    return b.finish(b.attention(b.input(1, tokens, 8), heads, 64, late))


def minilm(tokens):
    """Six blocks, 384 wide, behind an embedding. The vocabulary is smaller than MiniLM's."""
    b = Shapes(0)
    table = (b.codes((1000, 384)) >> 8).astype(np.int8)
    x = b.layer_norm(b.embedding(table, 1, tokens))
    for _ in range(6):
        x = b.encoder_block(x, heads=12)
    return b.finish(x)
