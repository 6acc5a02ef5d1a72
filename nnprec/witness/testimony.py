"""What the module really does in the dtype under test: it raises, agrees, or keeps fewer digits."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from nnprec.engine.simulation import Simulation
from nnprec.engine.witness import RunFailed
from nnprec.graph.nodes import Layer
from nnprec.measure.measurement import Measurement
from nnprec.measure.simulations import simulations_of
from nnprec.precision.keys import Precision
from nnprec.precision.modes import has_no_mode, is_native, mode_of, precision_in
from nnprec.reference.model import ReferenceModel
from nnprec.results import RealRun
from nnprec.witness.confirmation import confirm
from nnprec.witness.departure import first_departure
from nnprec.witness.replay import measure_real
from nnprec.witness.trial import Kept, Trial

# Digits by which correct kernels differ, as in the order of their sums: in a whole tensor, and in
# its worst part. Beyond that, the digits of n errors scatter by under 1 / sqrt(n).
_WHOLE_GAP, _PART_GAP = 0.2, 0.5


@dataclass(frozen=True)
class Testimony:
    real_run: RealRun | None = None
    note: str = ""  # what was not confirmed
    module: str | None = None  # that first departs
    failures: Sequence[RunFailed] = ()  # that any device would raise
    # If the real outputs are to count: their measurement, and the simulation that they stand for.
    measured: tuple[Measurement, Simulation] | None = None


def clearly_fewer(real: Kept, simulated: Kept) -> bool:
    return simulated.whole - real.whole > _WHOLE_GAP + 1 / math.sqrt(
        real.values
    ) or simulated.part - real.part > _PART_GAP + 1 / math.sqrt(real.samples)


@dataclass(frozen=True)
class Witnessed:
    """A model whose graph is confirmed. It runs once in each mode, and only when it is asked."""

    trial: Trial | None = None  # None if the model has no witness
    unconfirmed: Sequence[str] = ()
    simulate: bool = True
    _said: dict[tuple[str, str | None], Testimony] = field(default_factory=dict)

    @classmethod
    def of(cls, reference: ReferenceModel, simulate: bool = True) -> "Witnessed":
        """Raises `UserError` if the graph is not the model."""
        return cls(*confirm(reference), simulate)

    def notes(self, precisions: Sequence[Precision]) -> list[str]:
        notes = [*self.unconfirmed, *(self.testimony(each).note for each in precisions)]
        return [*dict.fromkeys(filter(None, notes))]

    def testimony(self, precision: Precision) -> Testimony:
        """The module has none of the user's other keys, so it speaks only where they agree."""
        if self.trial is None or has_no_mode(precision.keys):
            return Testimony()
        device, layers = precision.keys.get("device"), self.trial.reference.graph.layers[1:]
        own, notes = mode_of(precision.keys), []
        modes = (_mode_as_it_stands(precision, layer) for layer in layers)
        for mode in filter(None, dict.fromkeys([own, *modes])):
            found = self._in_mode(self.trial, mode, device)
            failures = [x for x in found.failures if _stands(layers, precision, mode, x.module)]
            if failures and found.real_run:
                raised = replace(found.real_run, error=failures[0].cause, place=failures[0].place)
                return Testimony(raised, failures=failures)
            notes += [
                f"No real run confirmed {precision.dtype}: without the other settings, "
                f"the module raises {failure.cause}."
                for failure in found.failures
            ]
        if notes:
            return Testimony(note=notes[0])
        if not is_native(precision.keys):
            return Testimony()
        found = self._in_mode(self.trial, own, device)
        if found.module is None or _stands(layers, precision, own, found.module):
            return found
        return Testimony(found.real_run)

    def _in_mode(self, trial: Trial, mode: str, device: str | None) -> Testimony:
        if (mode, device) not in self._said:
            self._said[mode, device] = _testimony(trial, mode, device, self.simulate)
        return self._said[mode, device]


def _testimony(trial: Trial, mode: str, asked: str | None, simulate: bool) -> Testimony:
    plain, device = precision_in(mode, asked), trial.witness.device_for(asked)
    trial.reference.executor.announce("Running the model")
    try:
        values = trial.real(mode, device)
        real = trial.outputs_kept(values)
        found = RealRun(device=device, samples=trial.samples, digits=_digits(real))
        if not simulate:
            return Testimony(found)
        expected = trial.simulated(plain)
        simulated = trial.outputs_kept(expected)
        found = replace(found, simulated_digits=_digits(simulated))
        real, simulated = (
            real + trial.integers_kept(values),
            simulated + trial.integers_kept(expected),
        )
        if not any(map(clearly_fewer, real, simulated)):
            return Testimony(found)
        module = first_departure(trial, plain, device, clearly_fewer)
        if device == "cpu" and asked not in (None, "cpu"):  # the user's kernels are a GPU's
            return Testimony(found, module=module)
        (simulation,) = simulations_of(trial.whole, [plain])
        measured = measure_real(trial.whole, simulation, device), simulation
        return Testimony(found, module=module, measured=measured)
    except RunFailed as failure:
        every = failure, *trial.witness.failures(trial.reference.model, mode, device)
        if failures := [each for each in every if each.anywhere]:
            return Testimony(RealRun(device=device, samples=trial.samples), failures=failures)
        return Testimony(note=f"No real run confirmed {plain.dtype}: {failure.cause}.")


def _digits(outputs: Sequence[Kept]) -> float:
    return max(min(output.whole for output in outputs), 0.0)


def _stands(layers: Sequence[Layer], precision: Precision, mode: str, module: str | None) -> bool:
    """Whether that module is simulated just as PyTorch runs it in this mode."""
    own = [layer for layer in layers if layer.module == module]
    if not own:
        return mode == mode_of(precision.keys)
    return all(_mode_as_it_stands(precision, layer) == mode for layer in own)


def _mode_as_it_stands(precision: Precision, layer: Layer) -> str | None:
    """None where the keys stand for a change to the module's code."""
    keys = precision.keys_for(layer.name, layer.module)
    changed = "storage" in keys or keys.get("clamp_constants") or has_no_mode(keys)
    return None if changed else mode_of(keys)
