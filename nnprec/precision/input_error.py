"""The input's own error, apart from the arithmetic's: its `noise`, its levels and its format."""

from dataclasses import dataclass
from typing import Self

from nnprec.graph.nodes import Graph, Role
from nnprec.graph.noise import is_noisy
from nnprec.numerics.formats import EXACT
from nnprec.precision.keys import Precision, resolve
from nnprec.precision.rules import Rule
from nnprec.precision.table import Table


@dataclass(frozen=True)
class InputError:
    """The graph's noise, if it has any, and then these roundings. Many dtypes may share one."""

    rules: frozenset[tuple[int, Rule]] = frozenset()

    @classmethod
    def of(cls, table: Table) -> Self | None:
        """The error that is declared or, if none is, that of storing the input."""
        if is_noisy(table.graph) and not _has_own_format(table):
            return cls()
        rules = _input_rules(table)
        return cls(frozenset(rules.items())) if rules or is_noisy(table.graph) else None

    @classmethod
    def declared(cls, table: Table) -> Self | None:
        """By `noise`, `quantize` or a format of the input's own."""
        return cls.of(table) if is_noisy(table.graph) or _has_own_format(table) else None

    @classmethod
    def alone_in(cls, table: Table) -> Self | None:
        """If the table rounds nothing else."""
        rules = _input_rules(table)
        exact = all(keys.storage == EXACT for keys in table.layers[1:]) and not table.converted
        return cls(frozenset(rules.items())) if exact and rules == table.rules else None

    def table(self, graph: Graph) -> Table:
        precision = Precision({"dtype": EXACT.name})
        layers = [resolve(precision.keys)] * len(graph.layers)
        return Table(graph, precision, layers, dict(self.rules))


def _input_rules(table: Table) -> dict[int, Rule]:
    return {i: rule for i, rule in table.rules.items() if table.graph.nodes[i].role == Role.INPUT}


def _has_own_format(table: Table) -> bool:
    """One that is narrower than the arithmetic's, and that no layer of a mix shares."""
    own = table.layers[0].storage
    shared = resolve(table.precision.keys, declared=own).storage
    if shared == EXACT:
        return own != EXACT
    return not own.holds(shared) and all(keys.storage != own for keys in table.layers[1:])
