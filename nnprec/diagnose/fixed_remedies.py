"""Fixed-point formats that may cure a run, the narrowest first."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from nnprec.diagnose.figures import RunFigures
from nnprec.diagnose.fixed_formats import (
    MOST_BITS,
    fixed_format,
    integer_bits_for,
    is_signed,
    key_of,
    spelt,
    with_integer_bits,
)
from nnprec.diagnose.hazards import Hazard
from nnprec.diagnose.ranges import is_past, peak_at
from nnprec.graph.nodes import Node
from nnprec.numerics.formats import Format, fixed_point

_WORDS = (16, 24, 32, 48)


class Change(NamedTuple):
    key: str
    value: str
    layers: list[str]
    need: str  # in words: "7 integer bits"


class _Step(NamedTuple):
    node: Node
    format: Format
    signed: bool  # what its values need
    integer_bits: int


def fixed_changes(
    figures: RunFigures, blamed: Sequence[str], hazards: Sequence[Hazard]
) -> Iterator[list[Change]]:
    """Each is a remedy. First the binary point moves where values do not fit; then words grow."""
    table, negative = figures.simulation.table, any(hazard.negative for hazard in hazards)
    overflows = any(hazard.too_large for hazard in hazards)
    steps, cramped = [], []
    for node in figures.reference.program.nodes:
        if not (format := fixed_format(table, node)):
            continue
        size = peak_at(figures.reference, figures.measurement.peaks, node)
        at_fault = table.graph.layers[node.layer].name in blamed
        signed = is_signed(format) or (negative and at_fault)
        past = is_past(format, size) and node.index not in figures.measurement.masked
        held = format.integer_bits + signed - is_signed(format)
        needed = max(integer_bits_for(size, signed), held + 1) if past else held
        if needed < MOST_BITS:
            step = _Step(node, format, signed, needed)
            if at_fault or (past and overflows):
                steps.append(step)
            if (past or signed != is_signed(format)) and overflows:
                cramped.append(step)
    if cramped:
        yield from _fewest_first(_changes(figures, cramped))
    for word in _WORDS:
        if any(step.format.bits < word for step in steps):
            yield from _fewest_first(_changes(figures, steps, word))
            if overflows:  # a running sum can pass its total, which is all that was measured
                roomier = [x._replace(integer_bits=x.integer_bits + 4) for x in steps]
                yield from _fewest_first(_changes(figures, roomier, word))


def _fewest_first(changes: list[Change]) -> Iterator[list[Change]]:
    """Blame names layers, and not whether their weights or their other values are at fault."""
    weights = [change for change in changes if change.key == "weights"]
    others = [change for change in changes if change.key != "weights"]
    if weights and others:
        yield from (others, weights)
    if changes:
        yield changes


def _changes(figures: RunFigures, steps: Sequence[_Step], word: int = 0) -> list[Change]:
    """One format for each key, so that a few settings can state it."""
    table, changes = figures.simulation.table, []
    keys = [key_of(table, step.node) for step in steps]
    if set(keys) - {"dtype"}:  # the settings share their globs, and a dtype would undo the others
        keys = ["storage" if key == "dtype" else key for key in keys]
    for key in dict.fromkeys(keys):
        own = [step for step, its in zip(steps, keys, strict=True) if its == key]
        signed = any(step.signed for step in own)
        whole = min(max(step.integer_bits + signed - step.signed for step in own), MOST_BITS)
        widest = max((step.format for step in own), key=lambda format: format.bits)
        format = with_integer_bits(widest, whole, signed)
        if word > format.bits:
            format = fixed_point(whole, word - whole, signed=signed)
        if all(step.format == format for step in own):
            continue
        needs = {
            "a sign bit": any(step.signed and not is_signed(step.format) for step in own),
            f"{whole} integer bits": any(x.integer_bits > x.format.integer_bits for x in own),
            "more fraction bits": format.fraction_bits > min(x.format.fraction_bits for x in own),
        }
        layers = [*dict.fromkeys(table.graph.layers[step.node.layer].name for step in own)]
        need = " and ".join(words for words, wanted in needs.items() if wanted) or "a longer word"
        changes.append(Change(key, spelt(table, own[0].node.layer, format, key), layers, need))
    return changes
