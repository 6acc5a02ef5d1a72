"""Simulations that differ from one precision in a few layers."""

from dataclasses import dataclass

from nnprec.engine.simulation import Simulation
from nnprec.measure.simulations import simulations_of
from nnprec.numerics.formats import Format
from nnprec.precision.keys import Keys, Precision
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
