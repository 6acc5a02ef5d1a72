"""Simulations that differ from one precision in a few layers."""

from dataclasses import dataclass

from nnprec.engine.simulation import Simulation
from nnprec.measure.readings import simulations_of
from nnprec.numerics.formats import Format
from nnprec.precision.keys import Keys, Precision, Resolved
from nnprec.precision.table import Table
from nnprec.reference.arithmetic import DOUBLE_DOUBLE, FLOAT64
from nnprec.reference.model import ReferenceModel


@dataclass(frozen=True)
class _Widened(Precision):
    """As with a last rule for each of the `wide` layers, but with no globs to match."""

    wide: frozenset[str] = frozenset()
    wider: str = ""

    def keys_for(self, layer: str, module: str = "") -> Keys:
        if layer in self.wide:
            return Precision(self.keys, {layer: {"dtype": self.wider}}).keys_for(layer)
        return super().keys_for(layer, module)


def varied(reference: ReferenceModel, precision: Precision) -> Simulation:
    return simulations_of(reference, [precision])[0]


def widened(precision: Precision, layers: frozenset[str], wider: Format) -> Precision:
    return _Widened(precision.keys, precision.layers, layers, wider.name)


def narrower(table: Table, wider: Format) -> list[str]:
    """The layers that widening to this format would change."""

    def holds(keys: Resolved) -> bool:
        own = (keys.storage, keys.weights, keys.operands, keys.compute, keys.accumulate)
        return all(isinstance(each, Format) and each.holds(wider) for each in own)

    pairs = zip(table.graph.layers, table.layers, strict=True)
    return [layer.name for layer, keys in pairs if not holds(keys)]


def able_to_judge(reference: ReferenceModel, format: Format) -> ReferenceModel:
    """Against float64, a layer in float64 would seem exact."""
    if not format.needs_pairs or reference.arithmetic is not FLOAT64:
        return reference
    return reference.in_arithmetic(DOUBLE_DOUBLE)
