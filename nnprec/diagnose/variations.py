"""Many simulations that differ from one precision in a few layers, with their constants shared."""

from collections.abc import Hashable
from dataclasses import dataclass

from nnprec.engine.evaluate import evaluate
from nnprec.engine.model import Model
from nnprec.engine.simulation import Simulation
from nnprec.engine.simulator import Simulator
from nnprec.numerics.formats import Format
from nnprec.precision.keys import Keys, Precision
from nnprec.precision.table import Accumulate, Quantize, Rule, Table
from nnprec.reference.calibration import Calibration


@dataclass(frozen=True)
class _Widened(Precision):
    """As with a last rule for each of the `wide` layers, but with no globs to match."""

    wide: frozenset[str] = frozenset()
    wider: str = ""

    def keys_for(self, layer: str, module: str = "") -> Keys:
        if layer in self.wide:
            return Precision(self.keys, {layer: {"dtype": self.wider}}).keys_for(layer)
        return super().keys_for(layer, module)


class Variations:
    """Rounding a model's weights costs more than a short run, so each is rounded once a format."""

    def __init__(self, model: Model, base: Simulation) -> None:
        self._base, self._seed = base, model.seed
        self._calibration = Calibration(model, base.program)
        self._frozen = [node for node in base.program.nodes if node.index in base.program.frozen]
        self._numbers: dict[Hashable, int] = {}
        histories = self._histories(base.table)
        self._values = {histories[index]: value for index, value in base.constants.items()}

    def widened(self, layers: frozenset[str], wider: Format) -> Simulation:
        precision = self._base.table.precision
        return self.simulation(_Widened(precision.keys, precision.layers, layers, wider.name))

    def simulation(self, precision: Precision) -> Simulation:
        program, (table,) = self._base.program, self._calibration.tables([precision])
        histories = {i: x for i, x in self._histories(table).items() if i in self._base.constants}
        new = {index for index, history in histories.items() if history not in self._values}
        step = Simulator(table.rules, self._seed).constant_step
        found = evaluate(program.graph.ancestors(new), step, {}, keep=new)
        self._values |= {histories[index]: found[index] for index in new}
        constants = {index: self._values[history] for index, history in histories.items()}
        return Simulation(program, table, self._seed, constants)

    def _histories(self, table: Table) -> dict[int, int]:
        """A number for each constant that stands for every rounding on the way to it."""
        histories: dict[int, int] = {}
        for node in self._frozen:
            key = node.index, _identity(table.rules.get(node.index)), *map(histories.get, node.args)
            histories[node.index] = self._numbers.setdefault(key, len(self._numbers))
        return histories


def _identity(rule: Rule | None) -> Hashable:
    """Scales follow from the format, since one calibration serves all."""
    if isinstance(rule, Quantize):
        return rule.rounding, rule.format
    return (rule.accumulator, len(rule.scales)) if isinstance(rule, Accumulate) else rule
