"""What the core did over the calls of one command."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from matloom.spec.core.arch import Arch, describe
from matloom.support.text_table import TextTable, size_text

if TYPE_CHECKING:
    from matloom.host.stats import Stats


@dataclass
class CommandTotals:
    target: str
    arch: Arch
    macs: int = 0
    cycles: int | None = None
    link_bytes: int = 0
    saturations: int = 0
    host_ops: list[str] = field(default_factory=list)

    def add(self, stats: "Stats") -> None:
        self.macs += stats.macs
        if stats.cycles is not None:
            self.cycles = (self.cycles or 0) + stats.cycles
        self.link_bytes += stats.link_bytes
        self.saturations += stats.saturations
        self.host_ops += [op for op in dict.fromkeys(stats.host_ops) if op not in self.host_ops]

    @property
    def utilization(self) -> float | None:
        return self.cycles and self.macs / (self.cycles * self.arch.cells)

    def figures(self) -> dict[str, Any]:
        return vars(self) | {"arch": describe(self.arch), "utilization": self.utilization}

    def facts(self) -> dict[str, str]:
        """Return the figures as people read them, without those that the target lacks."""
        facts = {"target": f"{self.target}, {describe(self.arch)}"}
        facts["multiply-accumulates"] = f"{self.macs:,}"
        if self.cycles is not None:
            facts["cycles"] = f"{self.cycles:,}"
            facts["utilization"] = f"{self.utilization:.1%}"
        facts["link traffic"] = size_text(self.link_bytes)
        facts["saturations"] = f"{self.saturations:,}"
        facts["computed on the host"] = ", ".join(self.host_ops) or "nothing"
        return facts

    def sentence(self) -> str:
        """Say in one line what computed the answers."""
        cycles = "" if self.cycles is None else f", in {self.cycles:,} cycles"
        on_host = f" The host computed {', '.join(self.host_ops)}." if self.host_ops else ""
        return f"Ran on {self.target}, as {describe(self.arch)}{cycles}.{on_host}"

    def table(self) -> TextTable:
        return TextTable("", (), list(self.facts().items()))
