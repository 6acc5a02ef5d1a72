"""Remedies that stay in fixed point: a moved binary point, and longer words."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from nnprec.diagnose.figures import RunFigures
from nnprec.diagnose.hazards import Hazard
from nnprec.diagnose.ranges import (
    fixed_format,
    format_at,
    is_past,
    peak_at,
)
from nnprec.diagnose.remedies.settings import (
    Remedy,
    Setting,
    globs_for,
    named,
)
from nnprec.graph.nodes import Node, Role
from nnprec.numerics.formats import Format, fixed_point
from nnprec.precision.hls import in_format, is_hls
from nnprec.precision.keys import FORMAT_KEYS
from nnprec.precision.table import Table

_WORDS = (16, 24, 32, 48)
_MOST_BITS = 53  # that a float64 holds
_GUARD_BITS = 4  # a running sum can pass its total, which is all that was measured
_ROLE_KEYS = {Role.WEIGHTS: "weights", Role.OPERANDS: "operands", Role.READ: "operands"}


class _Need(NamedTuple):
    """What a step's values need, beside the format that it has."""

    node: Node
    format: Format
    signed: bool
    integer_bits: int


class _Change(NamedTuple):
    key: str
    value: str
    layers: list[str]
    need: str  # in words: "7 integer bits"

    def __str__(self) -> str:
        words = f"{self.need}: use {self.value}"
        return words if self.key == "dtype" else f"{words} for `{self.key}`"


def spelt(table: Table, layer: int, format: Format, key: str) -> str:
    """As an ap_fixed type where the layer's dtype is one. Only a dtype takes its modes."""
    dtype = table.given_keys(layer).get("dtype", "")
    if not is_hls(dtype):
        return format.name
    return in_format(dtype if key == "dtype" else "ap_fixed<16,6>", format)


def more_integer_bits(table: Table, hazard: Hazard) -> str:
    """For a fixed-point step: "7 integer bits: use q7.9"."""
    format = format_at(table, hazard.node)
    signed = _is_signed(format)
    count = max(_integer_bits_for(hazard.size, signed), format.integer_bits + 1)
    return str(_changes(table, [_Need(hazard.node, format, signed, count)])[0])


def fixed_point_remedies(
    figures: RunFigures, blamed: set[str], hazards: Sequence[Hazard]
) -> list[Remedy]:
    table = figures.simulation.table
    return [_in_fixed_point(table, each) for each in _fixed_changes(figures, blamed, hazards)]


def _fixed_changes(
    figures: RunFigures, blamed: set[str], hazards: Sequence[Hazard]
) -> Iterator[list[_Change]]:
    """Each is a remedy. First the binary point moves where values do not fit; then words grow."""
    table, negative = figures.simulation.table, any(hazard.negative for hazard in hazards)
    overflows = any(hazard.too_large for hazard in hazards)
    needs, cramped = [], []
    for node in figures.reference.program.nodes:
        if not (format := fixed_format(table, node)):
            continue
        size = peak_at(figures.reference, figures.measurement.peaks, node)
        at_fault = table.graph.layers[node.layer].name in blamed
        signed = _is_signed(format) or (negative and at_fault)
        past = is_past(format, size) and node.index not in figures.measurement.masked
        held = format.integer_bits + int(signed) - int(_is_signed(format))
        count = max(_integer_bits_for(size, signed), held + 1) if past else held
        if count < _MOST_BITS:
            need = _Need(node, format, signed, count)
            if at_fault or (past and overflows):
                needs.append(need)
            if count > format.integer_bits and overflows:
                cramped.append(need)
    yield from _fewest_first(_changes(table, cramped))
    for word in _WORDS:
        if any(need.format.bits < word for need in needs):
            yield from _fewest_first(_changes(table, needs, word))
            if overflows:
                guarded = [x._replace(integer_bits=x.integer_bits + _GUARD_BITS) for x in needs]
                yield from _fewest_first(_changes(table, guarded, word))


def _fewest_first(changes: list[_Change]) -> Iterator[list[_Change]]:
    """Blame names layers, and not whether their weights or their other values are at fault."""
    weights = [change for change in changes if change.key == "weights"]
    others = [change for change in changes if change.key != "weights"]
    if weights and others:
        yield from (others, weights)
    if changes:
        yield changes


def _changes(table: Table, needs: Sequence[_Need], word: int = 0) -> list[_Change]:
    """One format for each key, so that a few settings can state it."""
    keys, changes = [_key_of(table, need.node) for need in needs], []
    if set(keys) - {"dtype"}:  # the settings share their globs, and a dtype would undo the others
        keys = ["storage" if key == "dtype" else key for key in keys]
    for key in dict.fromkeys(keys):
        own = [need for need, its in zip(needs, keys, strict=True) if its == key]
        format = _format_for(own, word)
        if all(need.format == format for need in own):
            continue
        gains = []
        if any(need.signed and not _is_signed(need.format) for need in own):
            gains.append("a sign bit")
        if any(need.integer_bits > need.format.integer_bits for need in own):
            gains.append(f"{format.integer_bits} integer bits")
        if format.fraction_bits > min(need.format.fraction_bits for need in own):
            gains.append("more fraction bits")
        layers = [*dict.fromkeys(table.graph.layers[need.node.layer].name for need in own)]
        name = spelt(table, own[0].node.layer, format, key)
        changes.append(_Change(key, name, layers, " and ".join(gains) or "a longer word"))
    return changes


def _format_for(needs: Sequence[_Need], word: int) -> Format:
    """In the longest of their words, unless `word` is longer or no fraction bit would be left."""
    signed = any(need.signed for need in needs)
    count = min(max(x.integer_bits + int(signed) - int(x.signed) for x in needs), _MOST_BITS)
    widest = max((need.format for need in needs), key=lambda format: format.bits)
    fraction = widest.bits - count
    if fraction <= 0:
        fraction = max(min(widest.fraction_bits, _MOST_BITS - count), 0)
    return fixed_point(count, max(fraction, word - count), signed=signed)


def _in_fixed_point(table: Table, changes: Sequence[_Change]) -> Remedy:
    """Only one rule applies to a layer, so several keys share their globs."""
    layers = [*dict.fromkeys(name for change in changes for name in change.layers)]
    globs = globs_for(table, layers)
    settings = [Setting(change.key, change.value, glob) for change in changes for glob in globs]
    if len(layers) == len(table.graph.modules):
        who = "Every layer needs"
    else:
        who = f"{named(table, layers)} {'needs' if len(layers) == 1 else 'need'}"
    return Remedy(settings, f"{who} {'; and '.join(map(str, changes))}.")


def _key_of(table: Table, node: Node) -> str:
    """One not set on its own follows `storage`. A layer's dtype would undo those that were set."""
    key = "accumulate" if node.primitive.accumulates else "compute"
    if node.role and node.role != Role.CONSTANT:
        key = _ROLE_KEYS.get(node.role, "storage")
    given = table.given_keys(node.layer)
    own = [x for x in FORMAT_KEYS if given.get(x, "storage") != "storage"]
    if key in own:
        return key
    return "storage" if own else "dtype"


def _is_signed(format: Format) -> bool:
    return format.lowest < 0


def _integer_bits_for(size: float, signed: bool) -> int:
    """The least I with size < 2^I, and one for any sign."""
    return math.frexp(size)[1] + int(signed)
