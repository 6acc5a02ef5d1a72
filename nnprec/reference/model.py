"""A model in exact arithmetic: what every other reading of it is held against.

It only joins the parts. `points` says where the model is measured, `Selection` which values are
judged there, `runner` computes them, and `pilot` has their usual sizes.
"""

from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from copy import copy
from dataclasses import fields
from functools import cached_property

from nnprec.engine.batches import with_loss_scale
from nnprec.engine.effort import SECOND, Allowance, Shortcuts, affordable, is_large, mpmath_work
from nnprec.engine.executor import Batch, Executor
from nnprec.engine.model import Model, evaluations_in
from nnprec.engine.program import Program
from nnprec.engine.rounder import Rounder, exact_inputs
from nnprec.errors import UserError
from nnprec.numerics.arrays import Array
from nnprec.reference.arithmetic import Arithmetic
from nnprec.reference.calibration import Calibration
from nnprec.reference.judged import JudgedStage, JudgedValues, Rider, Selection
from nnprec.reference.pilot import Pilot
from nnprec.reference.points import Points
from nnprec.reference.runner import ReferenceRunner
from nnprec.reference.sequences import predicted_tokens
from nnprec.reference.sizes import SizeWalks, sizes_of
from nnprec.reference.trace import Trace

_OUTPUT_COPIES = 6  # that its sizes, errors and features take at once in a measurement


class RecordedModel(Model):
    """Its inputs have their noise and levels already, for every reading and the reference too."""

    @classmethod
    def of(cls, model: Model) -> "RecordedModel":
        return cls(**{field.name: getattr(model, field.name) for field in fields(model)})

    def feed(self, evaluations: range) -> dict[int, Array]:
        """A step whose value is given does not run, so no reading adds the noise again."""
        values = super().feed(evaluations)
        clean, rounder = exact_inputs(values), Rounder({}, self.seed, evaluations.start)
        for node in self.graph.nodes:
            if node.op == "noise":
                (input,) = node.args
                values[input] = values[node.index] = rounder.step(node, [clean[input]])
        return values


class ReferenceModel:
    def __init__(
        self, model: Model, program: Program, arithmetic: Arithmetic, dps: int, executor: Executor
    ) -> None:
        self.model, self.program, self.graph, self.dps = model, program, model.graph, dps
        self.executor, self.shortcuts = executor, Shortcuts()
        self.calibration = Calibration(model, program, executor)
        self.points = Points(model)
        self._selection = Selection(model, program, self.points)
        may_be_small = not model.step or model.step.loss == "projection"  # unlike a real loss
        self.sizes = {
            position: sizes_of(self.graph, point.node)
            for position, point in enumerate(self.points.outputs)
            if may_be_small and not point.is_gradient
        }
        self._use(arithmetic)
        self.tokens = predicted_tokens(model, self.runner, self._selection.padding)

    def of_model(self, model: Model) -> "ReferenceModel":
        """Another model's, in the same arithmetic."""
        return ReferenceModel(model, Program(model.graph), self.arithmetic, self.dps, self.executor)

    def in_arithmetic(self, arithmetic: Arithmetic) -> "ReferenceModel":
        other = copy(self)
        other._use(arithmetic)
        return other

    def at_loss_scale(self, scale: float) -> "ReferenceModel":
        """Of a training step."""
        other = copy(self)
        other.model = with_loss_scale(self.model, scale)
        other.calibration = Calibration(other.model, self.program, self.executor)
        other._use(self.arithmetic)
        return other

    def on_recorded_inputs(self) -> "ReferenceModel":
        """With the input's noise and levels, so that only the arithmetic errs against it."""
        other = copy(self)
        other.model = RecordedModel.of(self.model)
        other._use(self.arithmetic)
        return other

    @property
    def is_recorded(self) -> bool:
        return isinstance(self.model, RecordedModel)

    @cached_property
    def batches(self) -> list[range]:
        """Of every measurement."""
        outputs = (x.size // len(x.nodes) for x in self.points.outputs if not x.is_gradient)
        held = len(self.points) + _OUTPUT_COPIES * sum(outputs)
        return self.program.batches(self.model.evaluations, held)

    def takes_riders(self, evaluations: int) -> bool:
        """Whether a pass over so many of the first evaluations can share a measurement's."""
        is_plain = self.executor.is_local and not self.graph.original
        return is_plain and evaluations <= len(self.batches[0])

    @contextmanager
    def pilot_riding(self) -> Iterator[list[Rider]]:
        """For a measurement, whose batches need the pilot. It runs now unless riding pays."""
        pays = self.model.evaluations == 1 or is_large(self.program)
        pilot = self._pilot if pays and self.takes_riders(self._pilot.evaluations) else self.pilot
        if pilot.has_begun:
            yield []
            return
        with pilot.riding() as rider:
            yield [rider]

    @property
    def pilot(self) -> Pilot:
        """It runs when it is first asked for, which must not be from within a batch."""
        if not self._pilot.has_begun:
            self.executor.announce("Looking at the first samples")
            self._pilot.run(self._selection, self.trace)
        return self._pilot

    def trace(
        self,
        feed: Mapping[int, Array],
        remember: bool = False,
        erring: bool = False,
        whole: bool = False,
    ) -> Trace:
        """One batch. An `erring` input may lead to an index out of range, which then gives NaN.

        An output that comes in tiles can be judged as one tensor only if the trace is `whole`.
        """
        runner = self.runner.for_erring_input() if erring or self.is_recorded else self.runner
        return Trace(runner, self._selection.stages(evaluations_in(feed), whole), feed, remember)

    def judge(
        self, trace: Trace, nodes: Collection[int] | None = None, batch: Batch | None = None
    ) -> Iterator[JudgedStage]:
        """Runs a trace, and judges all layers and outputs unless `nodes` are given."""
        return self._selection.judge(trace, nodes, batch)

    def judged_values(self, trace: Trace, nodes: Collection[int]) -> dict[int, JudgedValues]:
        return {i: x for found in self.judge(trace, nodes) for i, x in found.judged.items()}

    def size_walks(self, trace: Trace) -> SizeWalks:
        return SizeWalks(self.program, self.sizes, trace)

    def _use(self, arithmetic: Arithmetic) -> None:
        work = mpmath_work(self.program) * self.model.evaluations
        if arithmetic.dps and not affordable(Allowance.MPMATH_ON_REQUEST, work, 1):
            cause = f"mpmath would take about {work / SECOND / 3600:,.0f} hours"
            hint = "use fewer --samples, or double-double, which mpmath checks"
            raise UserError(cause, place="--reference", hint=hint)
        self.arithmetic = arithmetic
        self.runner = ReferenceRunner(self.program, arithmetic, self.dps)
        self._pilot = Pilot(self.model, self.program, self.points, self.dps)
