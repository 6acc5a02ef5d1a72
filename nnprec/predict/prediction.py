"""Predicts each table's errors on as many samples as the budget of effort allows."""

import math
from collections.abc import Container, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import chain

import numpy as np

from nnprec.engine.effort import Allowance, affordable
from nnprec.engine.executor import Batch
from nnprec.graph.nodes import Role
from nnprec.numerics.arrays import Array
from nnprec.numerics.digits import relative_error
from nnprec.numerics.native_product import Native
from nnprec.numerics.norms import norms
from nnprec.precision.input_error import InputError
from nnprec.precision.keys import Precision
from nnprec.precision.table import Table, build_table
from nnprec.predict.backward import GradientProbes
from nnprec.predict.forward import ErrorProbes
from nnprec.predict.inputs import UNIFORM, FeatureVariances, InputProbes
from nnprec.predict.probes import MOST_PROBES, Probes, digit_offsets, needed_probes
from nnprec.predict.shares import Slopes, Variances
from nnprec.predict.steps import StepErrors
from nnprec.reference.model import ReferenceModel
from nnprec.reference.points import Point

_DRAWS = 2048  # samples times probes, which leaves about 0.007 digits of noise in a single value
_INDEPENDENT_VALUES = 4  # that one sample's output counts for, at most
_MANY_EVALUATIONS = 8  # from which the samples make up for half as many probes
_FEWEST_EVALUATIONS, _MOST_EVALUATIONS = 2, 1024
_THOROUGH_EVALUATIONS = 8192  # which gives each input's share to about 2%
_ENOUGH_VALUES = 2**16  # of an output, over the samples
_STRETCHES, _STRETCH = 8, 32  # the samples come from several places, since data may be sorted
_WEIGHT_WORK = 100  # that each batch spends on finding a weight's error
_MOST_OVERFLOWING = 4  # evaluations that are added because they overflow
_MODERATE = 1e9  # so that products of errors and slopes stay well within float32's range
_WORTH_COMPILING = 2e8  # the work that pays for a second set of kernels
_PROBE_VALUES = 2**26  # in one step, for the probes that go together


@dataclass(frozen=True)
class Prediction:
    """For one table. Arrays have the points first and the predicted samples last."""

    samples: Array  # their numbers
    references: Array  # norms
    errors: Array  # (points, probes, samples): norms
    input_noise: Array  # (points, samples): of the part that the input's own error causes
    features: Array  # that error's variance at the outputs, by input feature
    uniform: float  # likewise, all that `UNIFORM` adds; found only if that error is declared
    decided: set[int]  # the steps at which a changed decision outweighs the other errors
    variances: dict[int, float]  # at the outputs, each over its typical norm, by the node of origin
    reads: dict[int, float]  # likewise: what each exact read would add, were its source wider
    input_alone: bool = False  # nothing else errs
    forward: bool = True  # or else `errors` were not found

    @classmethod
    def joined(cls, parts: Sequence["Prediction"]) -> "Prediction":
        arrays = zip(
            *((x.samples, x.references, x.errors, x.input_noise) for x in parts), strict=True
        )
        samples, references, errors, noise = (np.concatenate(each, -1) for each in arrays)
        variances = _mean((part.variances for part in parts), len(samples))
        reads = _mean((part.reads for part in parts), len(samples))
        decided = set().union(*(part.decided for part in parts))
        features = np.sum([part.features for part in parts], 0) / len(samples)
        uniform = sum(part.uniform for part in parts) / len(samples)
        return cls(samples, references, errors, noise, features, uniform, decided, variances, reads)

    @cached_property
    def relative_errors(self) -> Array:
        if self.input_alone:  # its probes are orthogonal, and so the more accurate
            return self.relative_input_errors
        points, probes = self.errors.shape[:2]
        errors = norms(self.errors, points) / math.sqrt(probes)
        return relative_error(errors, norms(self.references, points))

    @cached_property
    def relative_input_errors(self) -> Array:
        points = len(self.references)
        return relative_error(norms(self.input_noise, points), norms(self.references, points))

    def offsets(self, samples: int) -> tuple[Array, Array]:
        """Of the interval's ends, in digits, for a measurement on this many samples."""
        return digit_offsets(self.errors, self.references, samples)


@dataclass(frozen=True)
class _Request:
    reference: ReferenceModel
    tables: Sequence[Table]
    inputs: Sequence[InputError | None]  # of each table
    uniform: Table | None
    slopes: Slopes
    evaluations: int
    error_probes: int
    input_probes: int
    slope_probes: int
    reading: Container[int]
    dtype: Native


def predict(
    reference: ReferenceModel,
    tables: Sequence[Table],
    overflowing: Iterable[int] = (),
    *,
    pricing: Point | None = None,
    reading: Container[int] = (),
    by_kl: bool = False,
    forward: bool = True,
    among: int | None = None,
    stage: str = "Predicting",
) -> list[Prediction]:
    """The `overflowing` evaluations are among those taken, and all are `among` the first so many.

    With `pricing`, the variances are those at that point, and the exact reads of the tables at the
    positions in `reading` have one too. Without `forward`, only they are found, and the layers'
    errors are 0. Logits' variances are those of their KL divergence, but in `pricing` only `by_kl`.
    """
    model, program = reference.model, reference.program
    inputs = [None if pricing else InputError.of(table) for table in tables]
    declared = not pricing and any(map(InputError.declared, tables))
    uniform = build_table(model.graph, Precision(UNIFORM)) if declared else None
    batches = _chosen(reference, among or model.evaluations, list(overflowing), declared)
    count = sum(map(len, batches))
    if not pricing:
        samples = sum(len(model.samples_in(batch)) for batch in batches)
        reference.shortcuts.note(Allowance.PREDICTION, samples, model.samples.count)

    def probes(wanted: float, least: int, allowance: Allowance = Allowance.PROBES) -> int:
        most = min(max(math.ceil(wanted), least), MOST_PROBES)
        allowed = affordable(allowance, count * program.work, most, least)
        return 1 << (allowed.bit_length() - 1)  # a power of two, as orthogonal signs need

    slopes = _slopes(reference, [*tables, *filter(None, [uniform])], pricing, by_kl)
    wanted = _DRAWS / count / min(max(slopes.width, 1), _INDEPENDENT_VALUES)
    many = count >= _MANY_EVALUATIONS
    least = 1 if many or count * slopes.width >= _ENOUGH_VALUES else 2
    thorough = probes(MOST_PROBES, least, Allowance.INPUT_PROBES) if declared else 0
    input_values = sum(model.graph.nodes[index].size for index in model.graph.inputs.values())
    # The interval comes from their spread.
    fewest = 2 if many else 8 if model.step and count == 1 else 4
    error_probes = probes(8 * wanted if declared else wanted, fewest) if forward else 0
    job = _Request(
        reference,
        tables,
        inputs,
        uniform,
        slopes,
        evaluations=count,
        error_probes=error_probes,
        input_probes=needed_probes(input_values, thorough or probes(wanted, least)),
        slope_probes=needed_probes(slopes.width, thorough or probes(_DRAWS / count, least)),
        reading=reading,
        dtype=np.float32 if _float32_serves(reference, tables, count) else np.float64,
    )
    parts = reference.executor.map(partial(_predict_batch, job), model, program, batches, stage)
    found = [
        replace(
            Prediction.joined(each),
            forward=forward,
            input_alone=declared and not (table.rules or table.converted),
        )
        for table, each in zip(tables, zip(*parts, strict=True), strict=True)
    ]
    reference.executor.announce("Summing up")
    return found


def _mean(totals: Iterable[Mapping[int, float]], count: int) -> dict[int, float]:
    means: dict[int, float] = {}
    for index, total in chain.from_iterable(each.items() for each in totals):
        means[index] = means.get(index, 0.0) + total / count
    return means


def _chosen(
    reference: ReferenceModel, evaluations: int, overflowing: list[int], thorough: bool
) -> list[range]:
    """Batches that are spread evenly over the data."""
    program = reference.program
    narrowest = min(point.size for point in reference.points.outputs)
    enough = min(max(_ENOUGH_VALUES // narrowest, _STRETCH), _MOST_EVALUATIONS)
    enough = _THOROUGH_EVALUATIONS if thorough else enough
    most, least = min(evaluations, enough), min(evaluations, _FEWEST_EVALUATIONS)
    count = affordable(Allowance.PREDICTION, program.work, most, least)
    batches = program.batches(count, held=program.values // 8 + 2 * program.width)
    if count == evaluations:
        return batches
    worth_starting = int(
        count * program.work / (program.batch_work(0) + _WEIGHT_WORK * program.weights)
    )
    stretches = max(len(batches), min(_STRETCHES, count // _STRETCHES, worth_starting))
    starts = [evaluations * i // stretches for i in range(stretches)]
    batches = [range(start, start + count // stretches) for start in starts]
    others = [i for i in overflowing[:_MOST_OVERFLOWING] if not any(i in x for x in batches)]
    return [*batches, *(range(i, i + 1) for i in others)]


def _float32_serves(reference: ReferenceModel, tables: Sequence[Table], count: int) -> bool:
    """Probes need few digits, and take half the time and memory in float32."""
    medians = (each[1] for each in reference.pilot.quantiles.values() if each)
    paired = any(keys.storage.needs_pairs for table in tables for keys in table.layers)
    moderate = all(1 / _MODERATE < median < _MODERATE for median in medians)
    return reference.program.work * count > _WORTH_COMPILING and moderate and not paired


def _slopes(
    reference: ReferenceModel, tables: Sequence[Table], pricing: Point | None, by_kl: bool
) -> Slopes:
    program = reference.program
    rounded = set().union(*(table.rules for table in tables))
    wanted = [
        node.index
        for node in program.live
        if not node.integer
        and (
            node.index in rounded
            or node.op == "noise"
            or node.role in (Role.INPUT, Role.TWIN)
            or (pricing and node.role == Role.READ)
            or not program.frozen.isdisjoint(node.args)
        )
    ]
    if pricing:
        scales = dict.fromkeys(pricing.nodes, reference.pilot.scale(pricing))
        return Slopes(program, wanted, scales, pricing.nodes if by_kl else ())
    logits = {i for x in reference.points.logits for i in reference.points.outputs[x].nodes}
    return Slopes(program, wanted, reference.pilot.scales, logits)


@np.errstate(all="ignore")
def _predict_batch(job: _Request, batch: Batch) -> list[Prediction]:
    reference, program, seed = job.reference, job.reference.program, batch.model.seed
    feed, samples = batch.feed(), batch.model.samples_in(batch.evaluations)
    trace = reference.trace(feed, remember=True)
    together = max(_PROBE_VALUES // (program.largest * len(batch.evaluations)), 1)

    def groups(count: int) -> list[Probes]:
        ranges = (range(start, min(start + together, count)) for start in range(0, count, together))
        return [Probes(numbers, seed, batch.evaluations.start, job.dtype) for numbers in ranges]

    steps = [StepErrors(program, table, seed, trace) for table in job.tables]
    kind = GradientProbes if batch.model.step else ErrorProbes
    errors = [[kind(each, x, feed) for x in groups(job.error_probes)] for each in steps]
    inputs = {
        error: StepErrors(program, error.table(program.graph), seed, trace)
        for error in filter(None, job.inputs)
    }
    noises = {
        error: [InputProbes(each, x, feed) for x in groups(job.input_probes)]
        for error, each in inputs.items()
    }
    readers: list[ErrorProbes] = [*chain(*errors, *noises.values())]
    sizes: dict[int, Array] = {}
    hidden: dict[int, Array | None] = {}
    for found in reference.judge(trace, batch=batch):
        sizes |= {index: judged.norms for index, judged in found.judged.items()}
        hidden |= {i: x.hidden for i, x in found.judged.items() if i in job.slopes.scales}
        for reader in readers:
            reader.advance(found)
    for reader in readers:
        reader.close()
    if job.uniform:
        steps.append(StepErrors(program, job.uniform, seed, trace))
    draws = job.slope_probes * job.evaluations
    variances = [Variances(each, draws, i in job.reading) for i, each in enumerate(steps)]
    features = {error: FeatureVariances(each) for error, each in inputs.items()}
    job.slopes.run(trace, hidden, groups(job.slope_probes), [*variances, *features.values()])
    added = variances.pop().by_node if job.uniform else {}
    uniform = sum(x for i, x in added.items() if program.graph.nodes[i].op != "noise")
    trace.close()

    def by_probe(readers: Sequence[ErrorProbes]) -> Array:
        parts = [reference.points.by_point(reader.norms, len(samples)) for reader in readers]
        return np.concatenate(parts or [np.zeros((len(reference.points), 1, len(samples)))], 1)

    def input_noise(error: InputError | None) -> Array:
        found = np.hypot.reduce(by_probe(noises[error] if error else []), 1)
        return np.asarray(found / math.sqrt(job.input_probes))

    return [
        Prediction(
            samples=np.array(samples),
            references=reference.points.by_point(sizes, len(samples)),
            errors=by_probe(own),
            input_noise=input_noise(error),
            features=features[error].joined() / job.slope_probes if error else np.zeros(0),
            uniform=uniform / job.slope_probes,
            decided=set().union(*(reader.decided for reader in own)),
            variances=_mean([found.by_node], job.slope_probes),
            reads=_mean([found.reads], job.slope_probes),
        )
        for own, error, found in zip(errors, job.inputs, variances, strict=True)
    ]
