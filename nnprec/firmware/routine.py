"""A network as passes over arrays of integers, and where those arrays lie in memory."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import groupby
from typing import NamedTuple

import numpy as np

from nnprec.engine.simulation import Simulation
from nnprec.errors import UserError
from nnprec.firmware.integers import (
    Entry,
    Formula,
    Integer,
    Load,
    Loop,
    Memory,
    loads_of,
    parts_of,
    signed_bits,
)
from nnprec.firmware.nests import Nest
from nnprec.numerics.arrays import Array, Shape
from nnprec.numerics.quantizers import Quantizer
from nnprec.numerics.rules import Rounding
from nnprec.results import Firmware

WIDEST = 64  # bits, of C's integers


class CType(NamedTuple):
    bits: int
    signed: bool = True

    @classmethod
    def holding(cls, low: int, high: int) -> "CType":
        """The narrowest, and of two the signed one."""
        for bits in (8, 16, 32):
            if signed_bits(low, high) <= bits + (low >= 0):
                return cls(bits, signed_bits(low, high) <= bits)
        return cls(WIDEST)

    @property
    def ends(self) -> tuple[int, int]:
        half = 1 << self.bits - 1
        return (-half, half - 1) if self.signed else (0, 2 * half - 1)

    def __str__(self) -> str:
        return f"{'' if self.signed else 'u'}int{self.bits}_t"


@dataclass(frozen=True, eq=False)
class Pass:
    """target[places] = value."""

    layer: int
    target: Memory
    places: Array
    value: Integer

    @cached_property
    def reads(self) -> list[Memory]:
        parts = parts_of(self.value)
        return [*dict.fromkeys(x.memory for x in parts if isinstance(x, Load | Entry))]

    @cached_property
    def over_results(self) -> Nest:
        """It walks the target, and then what each load reads."""
        read = (np.broadcast_to(x.places, self.places.shape) for x in loads_of(self.value))
        return Nest.over([self.places, *read])

    @cached_property
    def over_terms(self) -> dict[Loop, Nest]:
        """Each walks what the loads in that loop's step read."""
        nests = {}
        for loop in (x for x in parts_of(self.value) if isinstance(x, Loop)):
            offsets = [x.offsets for x in loads_of(loop.args[1]) if x.offsets is not None]
            nests[loop] = Nest.over(offsets or [np.zeros(loop.terms, int)])
        return nests

    @property
    def tables_of_places(self) -> list[Memory]:
        nests = self.over_results, *self.over_terms.values()
        return [table for nest in nests for table in nest.tables.values()]

    def may_overwrite(self, memory: Memory) -> bool:
        """Whether it reads each value only for the result that takes its place."""
        loads = (x for x in loads_of(self.value) if x.memory is memory)
        return all(x.offsets is None and np.array_equal(x.places, self.places) for x in loads)


@dataclass(frozen=True, eq=False)
class InputPort:
    """A tensor of the model's, as a part of the caller's input array."""

    name: str
    start: int  # in that array
    shape: Shape
    node: int  # whose value the codes are
    places: Array  # of each of that node's values, in the tensor
    quantizer: Quantizer | None
    steps: Sequence[tuple[str, Array]]  # that a reading then goes through, with their operands
    rounding: Rounding  # and then this, to its code
    powers: Array  # of any `shifts`, which that rounding's last place is multiplied by

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def last_places(self) -> Array:
        """What the code 1 is to that node."""
        return self.rounding.format.smallest * self.powers

    @property
    def scale_and_offset(self) -> tuple[Array, Array]:
        """A code stands for offset + scale x code."""
        scale, offset = np.full(self.shape, self.last_places).ravel(), np.zeros(self.size)
        for op, operand in reversed(self.steps):
            undo = {"add": np.subtract, "sub": np.add, "mul": np.divide, "div": np.multiply}[op]
            scale = undo(scale, operand) if op in ("mul", "div") else scale
            offset = undo(offset, operand)
        return scale, offset + 0.0


@dataclass(frozen=True, eq=False)
class OutputPort:
    name: str
    start: int
    size: int
    node: int
    point: int


class Home(NamedTuple):
    array: str  # "input", "output", or the RAM for words of one width
    start: int
    type: CType


@dataclass(eq=False)
class Routine:
    simulation: Simulation  # whose bits it gives
    passes: list[Pass]
    inputs: list[InputPort]
    outputs: list[OutputPort]
    input_type: CType
    output_type: CType
    given: dict[Memory, Home]  # the arrays that lie in the caller's input and output
    flaws: list[UserError] = field(default_factory=list)  # that shorter words would cure

    def figures(self) -> Firmware:
        widest = max(self.widths.values(), default=0)
        return Firmware(flash_bytes=self.flash_bytes, ram_bytes=self.ram_bytes, widest_bits=widest)

    @cached_property
    def functions(self) -> list[list[Pass]]:
        """The passes of one layer after another."""
        return [[*passes] for _, passes in groupby(self.passes, lambda each: each.layer)]

    @cached_property
    def widths(self) -> dict[int, int]:
        """By layer, the bits of its widest product or partial sum."""
        found: dict[int, int] = {}
        for each in self.passes:
            parts = (x for x in parts_of(each.value) if isinstance(x, Integer))
            bits = max(max(x.bits, x.room if isinstance(x, Formula) else 0) for x in parts)
            found[each.layer] = max(found.get(each.layer, 0), bits)
        return found

    @cached_property
    def tables(self) -> dict[Memory, Memory]:
        """Each array of constants, with the first that holds the same."""
        firsts: dict[tuple[bytes, int | None], Memory] = {}
        return {
            x: firsts.setdefault((x.values.tobytes(), x.point), x)
            for each in self.passes
            for x in (*each.reads, *each.tables_of_places)
            if x.values is not None
        }

    @property
    def flash_bytes(self) -> int:
        """Of the constants. The code's size is up to the compiler."""
        return sum(x.size * self.type_of(x).bits // 8 for x in set(self.tables.values()))

    @property
    def ram_bytes(self) -> int:
        """Of the buffers, the input and the output."""
        buffers = sum(count * bits // 8 for bits, count in self.ram.items())
        ports = (self.inputs, self.input_type), (self.outputs, self.output_type)
        return buffers + sum(x.size * type.bits // 8 for each, type in ports for x in each)

    def type_of(self, memory: Memory) -> CType:
        home = self.given.get(memory)
        return home.type if home else CType.holding(memory.low, memory.high)

    @property
    def ram(self) -> dict[int, int]:
        """How many words of each width the buffers need."""
        counts: dict[int, int] = {}
        for memory, home in self.homes.items():
            if memory not in self.given:
                bits = home.type.bits
                counts[bits] = max(counts.get(bits, 0), home.start + memory.size)
        return dict(sorted(counts.items()))

    @cached_property
    def homes(self) -> dict[Memory, Home]:
        """Each buffer takes the first gap among those that are still to be read. Each width has an
        array of its own, since C lets only a type's signed and unsigned forms share memory.
        """
        homes, alive = dict(self.given), list[Memory]()
        last_reads = {x: each for each in self.passes for x in each.reads}
        for each in self.passes:
            if (target := each.target) not in homes:
                type = self.type_of(target)
                alone = sum(other.target is target for other in self.passes) == 1
                taken = [
                    (homes[x].start, homes[x].start + x.size)
                    for x in alive
                    if homes[x].type.bits == type.bits
                    if not (alone and last_reads[x] is each and each.may_overwrite(x))
                ]
                homes[target] = Home(f"ram{type.bits}", next(_gaps(taken, target.size)), type)
                alive.append(target)
            alive = [x for x in alive if last_reads[x] is not each]
        return homes


def _gaps(taken: list[tuple[int, int]], size: int) -> Iterator[int]:
    """Where so many values fit, in rising order.

    No gap starts inside a buffer that a pass may overwrite. So that pass writes at or below the
    place that it has just read.
    """
    for start in sorted({0, *(stop for _, stop in taken)}):
        if all(stop <= start or start + size <= first for first, stop in taken):
            yield start
