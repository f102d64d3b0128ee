"""Counters for loop nests. Where a flag steers much logic, it is a counter's sign bit."""

from amaranth import Module, Mux, Signal, Value, signed
from amaranth.lib import wiring
from amaranth.lib.wiring import In, Out


class Loop(wiring.Component):
    """Works through `total` things, `size` of them a step, and then starts again.

    restart  Go to the first step. It is needed whenever `total` has changed.
    cut      A step from here goes to the first, even if this is not the last.
    last     This step is the last.
    count    The things in this step: `size`, or fewer in the last.
    """

    def __init__(self, total: Value, size: int = 1) -> None:
        self._total, self._size = total, size
        inputs = {name: In(1) for name in ("restart", "step", "cut")}
        super().__init__(inputs | {"last": Out(1), "count": Out(range(size + 1))})

    def elaborate(self, platform: object) -> Module:
        m = Module()
        size = self._size
        # The things that are left after this step, less one.
        rest = Signal(signed(max(len(self._total), size.bit_length()) + 1), reset_less=True)
        reload = self.restart | self.last | self.cut
        with m.If(self.restart | self.step):
            m.d.sync += rest.eq(Mux(reload, self._total, rest) + Mux(reload, -size - 1, -size))
        tail = rest[: len(self.count)] + size + 1
        m.d.comb += [self.last.eq(rest[-1]), self.count.eq(Mux(self.last, tail, size))]
        return m


class Credits(wiring.Component):
    """Counts up to `most` of something, from `initial`. `take` only while it is `available`."""

    def __init__(self, most: int, initial: int) -> None:
        self._most, self._initial = most, initial
        super().__init__({"restart": In(1), "give": In(1), "take": In(1), "available": Out(1)})

    def elaborate(self, platform: object) -> Module:
        m = Module()
        spare = Signal(range(-1, self._most), init=self._initial - 1)
        with m.If(self.restart):
            m.d.sync += spare.eq(spare.init)
        with m.Elif(self.give != self.take):
            m.d.sync += spare.eq(spare + Mux(self.give, 1, -1))
        m.d.comb += self.available.eq(~spare[-1])
        return m


def digit(m: Module, step: Value, base: int, name: str) -> tuple[Signal, Value]:
    """Count steps modulo a small `base`. Returns the count, and the steps on which it wraps."""
    count = Signal(range(base), name=name)
    last = count == base - 1
    with m.If(step):
        m.d.sync += count.eq(count + 1 if base.bit_count() == 1 else Mux(last, 0, count + 1))
    return count, step & last
