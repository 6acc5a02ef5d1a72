"""Something that happened at one step."""

from dataclasses import dataclass

from nnprec.graph.nodes import Node, Role
from nnprec.graph.primitives import ACCUMULATIONS
from nnprec.numerics.formats import FLOAT64, Format
from nnprec.precision.table import Table
from nnprec.results import Code

RANGE_CODES = frozenset(
    {"overflow", "underflow", "saturation", "wraparound", "constant_out_of_range", "invalid"}
)


@dataclass(frozen=True)
class Hazard:
    code: Code
    node: Node
    size: float  # the magnitude that did not fit, the factor by which errors grow, or the part lost
    too_large: bool = False
    negative: bool = False  # the value was -size, in a format with no sign
    pole: Node | None = None  # a later step whose value or slope this rounding makes infinite

    @property
    def is_stall(self) -> bool:
        """Stagnation over the steps of a loop, and not inside one kernel's sum."""
        return self.code == "stagnation" and self.node.op not in ACCUMULATIONS


def format_at(table: Table, node: Node) -> Format:
    rule = table.rules.get(node.index)
    return rule.rounding.format if rule else FLOAT64


def is_stored_constant(node: Node) -> bool:
    return node.role in (Role.CONSTANT, Role.PARAMETER, Role.WEIGHTS)
