"""What a fixed-point plan settles besides word lengths, so that C can do exactly what it says.

That is the input's scales, the functions' tables, the formats of a layer's own numbers, and weights
that are short enough for the accumulator. The widths come from the reading that writes the C.
"""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from fractions import Fraction

import numpy as np

from nnprec.engine.evaluate import evaluate
from nnprec.engine.simulation import Simulation
from nnprec.errors import UserError
from nnprec.firmware.readings import only_copies, scaling_constant
from nnprec.firmware.translation import translate
from nnprec.firmware.vectors import sample_ends
from nnprec.graph.flow import readers_of
from nnprec.graph.nodes import Graph, Role
from nnprec.numerics.arrays import Array
from nnprec.numerics.formats import EXACT, Format, fixed_point, parse_format
from nnprec.precision.interpolation import tabulated_steps
from nnprec.precision.keys import FINEST_STEP, Keys, Precision
from nnprec.precision.shifts import shifted_casts
from nnprec.precision.table import stored_constants
from nnprec.questions.plan.request import WordRequest
from nnprec.questions.plan.words import Reaches, WordRange, declared_ends
from nnprec.reference.arithmetic import FLOAT64
from nnprec.reference.model import ReferenceModel
from nnprec.results import Violation

_NUMBER_BITS = 16  # at least, for a layer's own numbers: they are few, so they cost nothing
_PLAIN_BITS = 8  # a number with no more fraction bits, such as 0.5, is used as it is
_MOST_SHIFTED = 64  # features. More are an image's or a signal's, and share their unit
_MOST_SHIFT = 99  # that the key takes
_LEAST_SPREAD = 3  # bits between the features' sizes, from which each gets its own binary point


def for_firmware(graph: Graph, request: WordRequest, accumulator_bits: int) -> WordRequest:
    """A leading scaler is left exact, so that it becomes the input's scale and offset."""
    kept, scaler = [*request.kept], _leading_scaler(graph)
    if scaler and not request.hls and all(map(_may_fold, (kept[x] for x in (0, *scaler)))):
        for layer in scaler:
            kept[layer] = {**kept[layer], "constants": EXACT.name}
        for layer in (0, *scaler[:-1]):
            kept[layer] = {**kept[layer], "storage": EXACT.name}
    lengths = _multipliable(request.lengths, accumulator_bits)
    return replace(request, kept=kept, lengths=lengths, accumulator_bits=accumulator_bits)


def _may_fold(keys: Keys) -> bool:
    return all(keys.get(x, EXACT.name) == EXACT.name for x in ("dtype", "storage", "constants"))


def _leading_scaler(graph: Graph) -> list[int]:
    """The layers that alone read the only input, up to the last that scales or offsets it."""
    if len(graph.inputs) != 1:
        return []
    readers = readers_of(graph.ancestors(graph.outputs.values()))
    node, layers, scaled = graph.nodes[min(graph.inputs.values())], list[int](), False
    found: list[int] = []
    while len(readers[node.index]) == 1 and node.index not in graph.outputs.values():
        (step,) = readers[node.index]
        scales = scaling_constant(graph, step) is not None
        if step.size != node.size or not (scales or only_copies(graph, step)):
            break
        node, scaled = step, scaled or scales
        if step.role == Role.RESULT:
            layers.append(step.layer)
            found, scaled = [*layers] if scaled else found, False
    return found


def _multipliable(lengths: Sequence[int], bits: int) -> tuple[int, ...]:
    """Those of which any two have a product that fits, and the next if it fits with those."""
    short = [x for x in lengths if 2 * x <= bits] or [lengths[0]]
    longer = (x for x in lengths if 2 * short[-1] < bits and short[-1] < x <= bits - short[-1])
    return (*short, *[*longer][:1])


class FirmwareKeys:
    """The keys that go with a choice of formats."""

    def __init__(self, reference: ReferenceModel, request: WordRequest) -> None:
        self._reference, self._request = reference, request
        self._given = [{**request.keys, **own} for own in request.kept]
        tabled = {node.layer for node in tabulated_steps(reference.graph)}
        self._tabled = {x for x in tabled if "table_step" not in self._given[x] and not request.hls}
        self._numbers = _own_numbers(reference.graph, self._given)
        self._shifts, self._shifted_reaches = self._input_shifts()

    def in_words(self, reaches: Reaches) -> Reaches:
        """With the shifted values in place of the true ones."""
        own = self._shifted_reaches
        in_range = {**reaches.in_range, **own} if reaches.in_range else {}
        return Reaches({**reaches.roomy, **own}, {**reaches.tight, **own}, in_range)

    def _input_shifts(self) -> tuple[Array | None, dict[int, float]]:
        """Each feature's range, or twice its samples', then fills the same format."""
        reference, request = self._reference, self._request
        casts = shifted_casts(reference.graph)
        if not casts or request.hls or casts.input.shape[-1] > _MOST_SHIFTED:
            return None, {}
        words = [(0, "storage"), *((x.layer, "weights") for x in casts.weights)]
        if not all(request.chooses(*x) and "operands" not in self._given[x[0]] for x in words):
            return None, {}
        ends = [2 * x for each in sample_ends(reference.model) for x in each.values()]
        declared = [x for pair in declared_ends(reference).values() for x in pair]
        sizes = np.abs(declared if reference.model.box else [*ends, *declared]).max((0, 1))
        if not (sizes < 2.0**_MOST_SHIFT).all():
            return None, {}
        shifts = np.frexp(np.where(sizes > 0, sizes, sizes.max()))[1].clip(-_MOST_SHIFT)
        if given := self._given[0].get("shifts"):
            shifts = np.array(given.split(","), int)
        elif np.ptp(shifts) < _LEAST_SPREAD:
            return None, {}
        if len(shifts) != len(sizes):  # the table refuses it
            return None, {}
        values = {x.index: reference.runner.constant(x.index).real for x in casts.weights}
        values[casts.input.index] = sizes
        return shifts, {i: float(abs(values[i] / x).max()) for i, x in casts.scales(shifts).items()}

    def of_layer(self, layer: int, keys: Keys) -> dict[str, str]:
        """To add to these, which hold its formats."""
        own, storage = {}, parse_format(keys.get("storage", EXACT.name))
        if layer == 0 and self._shifts is not None:
            own["shifts"] = ", ".join(map(str, self._shifts))
        if layer in self._tabled and storage.fixed:
            # A chord is off by up to step^2 / 8, which is then half a last place.
            bits = min(math.ceil(storage.fraction_bits / 2) - 1, FINEST_STEP)
            own["table_step"] = str(Fraction(1, 2 ** max(bits, 0)))
        if layer in self._numbers and storage.fixed:
            lengths = self._request.lengths
            bits = next((x for x in lengths if x >= max(storage.bits, _NUMBER_BITS)), lengths[-1])
            own["constants"] = WordRange(self._numbers[layer]).format(bits).name
        return own

    def with_coarser_tables(self, precision: Precision) -> list[Precision]:
        """The steps that the plan chose, doubled once, twice and so on, until all are 1."""
        layers = (self._reference.graph.layers[number] for number in self._tabled)
        globs = filter(None, (precision.rule_for(x.name, x.module) for x in layers))
        rules = {x: keys for x in globs if "table_step" in (keys := precision.layers[x])}
        found = []
        while any(keys["table_step"] != "1" for keys in rules.values()):
            steps = {x: min(2 * Fraction(keys["table_step"]), 1) for x, keys in rules.items()}
            rules = {x: {**keys, "table_step": str(steps[x])} for x, keys in rules.items()}
            found.append(replace(precision, layers={**precision.layers, **rules}))
        return found

    def shortened(self, simulation: Simulation, rules: Sequence[Keys]) -> list[Keys]:
        """Each layer's keys, with as many fraction bits off its weights, or else off its numbers,
        as its sums are too wide by.
        """
        found, request = [*rules], self._request
        widths: Mapping[int, int] = {}
        with suppress(UserError):  # `violations` gives the cause
            widths = translate(simulation).widths
        for layer, bits in widths.items():
            key = "weights" if "weights" in rules[layer] else "constants"
            is_ours = key in rules[layer] and key not in self._given[layer]
            if is_ours and (excess := bits - (request.accumulator_bits or bits)) > 0:
                format = _with_fewer_fraction_bits(parse_format(rules[layer][key]), excess, request)
                found[layer] = {**rules[layer], key: format.name}
        return found

    def violations(self, simulation: Simulation) -> Iterator[Violation]:
        table, limit = simulation.table, self._request.accumulator_bits or 0

        def violation(layer: int, bits: int | None, message: str) -> Violation:
            name = table.graph.layers[layer].name
            return Violation(
                dtype=table.precision.dtype,
                layer=name,
                rule="accumulator_bits",
                criterion="accumulator_bits",
                value=bits,
                limit=limit,
                blame=name,
                message=message,
            )

        try:
            routine = translate(simulation)
        except UserError as error:  # a table with an entry for every input needs short words
            yield violation(0, None, error.cause)
            return
        for layer, bits in routine.widths.items():
            if bits > limit:
                name = table.graph.layers[layer].name
                yield violation(layer, bits, f"{name} needs {bits} bits, and may have {limit}")
        if max(routine.widths.values(), default=0) <= limit:
            yield from (violation(0, None, flaw.cause) for flaw in routine.flaws)


def _with_fewer_fraction_bits(format: Format, fewer: int, request: WordRequest) -> Format:
    """In the shortest word that is allowed. The bits that are left over become integer bits."""
    fraction_bits = max(format.fraction_bits - fewer, 0)
    bits = next(x for x in request.lengths if x >= format.integer_bits + fraction_bits)
    return fixed_point(bits - fraction_bits, fraction_bits)


def _own_numbers(graph: Graph, given: Sequence[Keys]) -> dict[int, float]:
    """The largest constant of each layer that has some with no format, such as a slope of 0.01."""
    nodes = [graph.nodes[index] for index in stored_constants(graph)]
    nodes = [x for x in nodes if x.args and not x.integer and x.role != Role.WEIGHTS]
    indices = {node.index for node in nodes}
    values = evaluate(graph.ancestors(indices), FLOAT64.step, {}, indices)
    sizes, unformatted = defaultdict[int, float](float), set[int]()
    for node in nodes:
        value = np.nan_to_num(values[node.index].real, posinf=0.0, neginf=0.0)
        sizes[node.layer] = max(sizes[node.layer], float(abs(value).max(initial=0.0)))
        if node.role not in (Role.PARAMETER, Role.RESULT) and (value * 2**_PLAIN_BITS % 1).any():
            unformatted.add(node.layer)
    return {x: sizes[x] for x in unformatted if given[x].keys().isdisjoint(("dtype", "constants"))}
