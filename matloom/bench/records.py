"""What the benchmarks measure, and the figures that follow from it."""

from dataclasses import dataclass, field

from matloom.spec.core.machine import MAPPED, SERIAL, LinkSpec, ethernet_at

#: The presets whose whole design meets its clock after routing. Any other core's is assumed.
ROUTED_PRESETS = frozenset(
    (
        *("ulx3s-85f", "ulx3s-45f", "ulx3s-25f", "ulx3s-12f", "ecpix5-85f", "icebreaker"),
        *("tang-nano-9k", "tang-primer-20k", "icesugar-pro", "icepi-zero", "colorlight-i9"),
    )
)


@dataclass(frozen=True)
class Run:
    """Work that a core did. Cycles and memory traffic are from its own counters."""

    name: str
    core: str
    cells: int
    word_bytes: int
    clock_mhz: int
    #: Whether the host reaches this core through a serial link.
    serial: bool
    macs: int
    cycles: int
    #: None on a small core, which keeps no such counter.
    memory_bytes: int | None
    weight_bytes: int
    link_bytes: int
    #: The same work in float32, on one core of the host.
    torch_seconds: float
    #: Whether it gave what the emulator gives.
    exact: bool
    ethernet: bool = field(default=False, kw_only=True)
    ethernet_mbps: int = field(default=1000, kw_only=True)
    #: The clock of a memory that has its own. It moves a word in each of its cycles.
    memory_mhz: int | None = field(default=None, kw_only=True)

    #: The same work in ONNX Runtime on that core, in float32 and at 8 bits, if it was measured.
    onnx_seconds: float | None = field(default=None, kw_only=True)
    onnx8_seconds: float | None = field(default=None, kw_only=True)
    #: PyTorch's answer over the error of ours, and of those two.
    decibels: float | None = field(default=None, kw_only=True)
    onnx_decibels: float | None = field(default=None, kw_only=True)
    onnx8_decibels: float | None = field(default=None, kw_only=True)

    @property
    def clock_is_assumed(self) -> bool:
        return self.core not in ROUTED_PRESETS

    def link(self) -> LinkSpec:
        if self.ethernet:
            return ethernet_at(self.clock_mhz, self.ethernet_mbps)
        return SERIAL if self.serial else MAPPED

    def peak_bytes_a_cycle(self) -> float:
        return self.word_bytes * (self.memory_mhz or self.clock_mhz) / self.clock_mhz

    @property
    def utilization(self) -> float:
        return self.macs / (self.cycles * self.cells)

    @property
    def seconds(self) -> float:
        return self.cycles / (self.clock_mhz * 1e6)

    @property
    def gmacs_per_second(self) -> float:
        return self.macs / self.seconds / 1e9

    @property
    def bandwidth_share(self) -> float | None:
        return self.memory_bytes and self.memory_bytes / (self.cycles * self.peak_bytes_a_cycle())

    @property
    def link_seconds(self) -> float | None:
        return self.link().seconds(self.link_bytes)

    @property
    def call_seconds(self) -> float:
        """From the call to its result: the core's time and then the link's, with no overlap."""
        return self.link().call_seconds(self.seconds, self.link_bytes)

    @property
    def upload_seconds(self) -> float | None:
        return self.link().seconds(self.weight_bytes)


@dataclass(frozen=True)
class ForwardPass(Run):
    """One forward pass. Its link bytes include the program, which a second pass would not send."""

    estimated_cycles: int
    #: Each weight of a linear layer, each input and each output, moved once.
    least_bytes: int
    program_bytes: int
    cosine: float
    host_ops: int
    array_cycles: int | None = None
    vector_cycles: int | None = None
    weight_stalls: int | None = None
    dma_stalls: int | None = None
    #: SCALE-Sim as it is, with partial sums free, and with no memory at all.
    scalesim_cycles: int | None = None
    scalesim_favoured_cycles: int | None = None
    scalesim_stall_free_cycles: int | None = None

    @property
    def estimate_error(self) -> float:
        return self.estimated_cycles / self.cycles - 1

    @property
    def roofline_cycles(self) -> int:
        """No design with this array and this memory can take fewer."""
        return round(max(self.macs / self.cells, self.least_bytes / self.peak_bytes_a_cycle()))


@dataclass(frozen=True)
class Token(Run):
    """One token of a text, with the keys and values of those before it cached."""

    position: int
    #: How many tokens the emulator drew with the cache and without, and whether they agreed.
    tokens_compared: int
    same_without_cache: bool


@dataclass(frozen=True)
class ToolCost:
    """A figure of the tools themselves, on the host."""

    name: str
    value: float
    unit: str
    #: Limits past which the figure counts as a regression. Only the JSON shows them, and `met`.
    at_least: float | None = None
    at_most: float | None = None

    @property
    def met(self) -> bool:
        return self.value >= (self.at_least or 0) and self.value <= (self.at_most or self.value)


Record = ForwardPass | Token | ToolCost


def wrong(record: Record) -> bool:
    """Tell whether a run's results were wrong, as opposed to slow."""
    if isinstance(record, Token) and not record.same_without_cache:
        return True
    return isinstance(record, Run) and not record.exact
