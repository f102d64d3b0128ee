"""Lowering a whole program, which may take decomposing operators or fixing a size first."""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.fx import GraphModule, Node

from matloom.support.errors import MatloomError

from ..capture.program import Capture
from .columns import columns_in_units
from .dimensions import Pins
from .table import LOWERINGS
from .walk import Lowered, Refusal, Walk, functional_form, lowering_of


class Unlowered(MatloomError):
    """The core cannot do some operators of a trace."""

    capture: Capture


def lower(capture: Capture, host_fallback: bool) -> Lowered:
    program = capture.program
    if not all(map(_mutation_is_local, _nodes(program))):
        program = program.run_decompositions({})
    lowered = _with_sizes_fixed(program, capture, fallback=False)
    refusals = whole = lowered.refusals
    if refusals and (table := _decompositions(refusals)) is not None:
        simpler = program.run_decompositions(table)
        lowered = _with_sizes_fixed(simpler, capture, fallback=False)
        # Name the operators that the user wrote, and not their parts.
        written = {refusal.target for refusal in whole}
        failing = {(r.module, r.target if r.target in written else None) for r in lowered.refusals}
        refusals = [
            r for r in whole if failing & {(r.module, r.target), (r.module, None)}
        ] or lowered.refusals
        if len(refusals) < len(whole):
            program = simpler  # so that the host is left only what the core cannot do
    if not refusals:
        return lowered
    # This is tried even without host_fallback, so that it is advised only where it works.
    helped = _with_sizes_fixed(program, capture, fallback=True)
    if host_fallback and not helped.refusals:
        return helped
    listing = _listing(helped.refusals if host_fallback else refusals)
    remedy = _remedy(refusals, helped.refusals, host_fallback)
    refusal = Unlowered("\n".join(["The core cannot do these operators:", *listing, remedy]))
    refusal.capture = capture
    raise refusal


def _decompositions(refusals: list[Refusal]) -> dict[Any, Any] | None:
    """Return torch's rules for the operators that have no lowering, if any may help."""
    refused = {refusal.target for refusal in refusals if hasattr(refusal.target, "overloadpacket")}
    refused = {target for target in refused if target.overloadpacket.__name__ not in LOWERINGS}
    rules = torch.export.default_decompositions().materialize() if refused else {}
    if not any(target in rules or target._can_decompose() for target in refused):
        return None
    return {
        target: rule
        for target, rule in rules.items()
        if target in refused or lowering_of(target) is None
    }


def _nodes(program: ExportedProgram) -> Iterator[Node]:
    for module in program.graph_module.modules():
        if isinstance(module, GraphModule):
            yield from module.graph.nodes


def _returns_alias(node: Node) -> bool:
    schema = getattr(node.target, "_schema", None)
    return schema is None or any(result.alias_info for result in schema.returns)


def _mutation_is_local(node: Node) -> bool:
    """Tell whether a node, if it works in place, changes nothing that has another name."""
    schema = getattr(node.target, "_schema", None)
    if schema is None or not schema.is_mutable:
        return True
    if functional_form(node.target) is None or not isinstance(node.args[0], Node):
        return False
    changed, changer = node.args[0], node
    while True:
        others = [user for user in changed.users if user is not changer]
        readers = [user for user in others if "val" in user.meta or user.op == "output"]
        if any(user > changer or _returns_alias(user) for user in readers):
            return False
        if not _returns_alias(changed):
            return True
        if not hasattr(changed.target, "_schema"):
            return False
        changed, changer = changed.args[0], changed


def _with_sizes_fixed(program: ExportedProgram, capture: Capture, fallback: bool) -> Lowered:
    """Lower, and start again if an operator needs a free size fixed."""
    pins = Pins(program, capture)
    while True:
        lowered = Walk(program, capture, pins.pinned, pins.varying, fallback).run()
        columns = columns_in_units(lowered.outputs, capture.calibration.batches)
        if not pins.fix(lowered.needs_fixed | columns):
            return lowered


def _listing(refusals: list[Refusal]) -> list[str]:
    places: dict[tuple[str, str], dict[str, None]] = defaultdict(dict)
    for refusal in refusals:
        places[refusal.name, refusal.reason][refusal.module or "the model's own forward"] = None
    return [
        f"  {name} in {', '.join(list(modules)[:8])}"
        + (f" and {len(modules) - 8} more modules" if len(modules) > 8 else "")
        + (f": {reason}" if reason else "")
        for (name, reason), modules in places.items()
    ]


def _remedy(for_core: list[Refusal], for_both: list[Refusal], host_fallback: bool) -> str:
    if not for_both:
        return (
            "Rewrite them, move them out of the model, or let the host run them with "
            "host_fallback=True (--host-fallback)."
        )
    hopeless = dict.fromkeys(refusal.name for refusal in for_both)
    everything = host_fallback or all(refusal.name in hopeless for refusal in for_core)
    these = "these" if everything else " or ".join(hopeless)
    return f"The host cannot run {these} either. Rewrite them, or move them out of the model."
