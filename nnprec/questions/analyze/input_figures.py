"""The input's own error in figures: what it leaves, how it grows, and where it matters.

They are of the erring input against the clean one, both in exact arithmetic.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from nnprec.diagnose.figures import RunFigures
from nnprec.engine.executor import Batch
from nnprec.engine.simulation import Simulation
from nnprec.measure.readings import simulation_of
from nnprec.numerics.arrays import Array, deviation
from nnprec.numerics.digits import digits_of
from nnprec.numerics.norms import norms
from nnprec.precision.input_error import InputError
from nnprec.precision.table import Table
from nnprec.predict.inputs import UNIFORM_BITS, feature_shape, stored_inputs
from nnprec.reference.model import ReferenceModel
from nnprec.results import MOST_LISTED_FEATURES, InputLimit, LayerResult, Run, SourceShare

_HARMLESS = 0.25  # of the input's variance, which costs log10(1.25) / 2 = 0.05 digits
_FEWEST_BITS = 2
_NEARLY_ALL = 1 - 1e-9  # 1 is kept for a run in which nothing else errs


def declared_digits(figures: RunFigures, caps: Array) -> Array:
    """By point, with the declared error alone: measured, or else predicted."""
    error, relative = InputError.declared(figures.simulation.table), np.zeros(len(caps))
    if run := figures.measurement.inputs.get(error):
        relative = run.stats.relative_errors()
    elif error and figures.prediction:
        relative = figures.prediction.relative_input_errors
    return np.where(relative == 0, np.inf, np.minimum(digits_of(relative, 1.0, np.inf), caps))


def with_gains(figures: RunFigures, results: list[LayerResult]) -> list[LayerResult]:
    run = figures.measurement.inputs.get(InputError.of(figures.simulation.table))
    reference, prediction = figures.reference, figures.prediction
    predicted = _gains(reference, prediction.input_noise if prediction else None)
    measured = _gains(reference, run.stats.error if run else None)
    return [
        replace(result, noise_gain=gain, measured_noise_gain=found)
        for result, gain, found in zip(results, predicted, measured, strict=True)
    ]


def with_input_figures(figures: RunFigures, run: Run, caps: Array) -> Run:
    """The limit is at the worst output. Its share is known only after the diagnosis."""
    worst = len(run.layers) + run.outputs.index(run.output)
    run = replace(run, input_limit=_input_limit(figures, caps, worst))
    variances = figures.prediction.features if figures.prediction else np.zeros(0)
    if len(variances) > MOST_LISTED_FEATURES or not 0 < variances.sum() < math.inf:
        return run
    shares = [*map(float, variances / variances.sum())]
    run = replace(run, input_shares=shares, input_features=_feature_names(figures.reference))
    error = InputError.declared(figures.simulation.table)
    if error is None or figures.reference.is_recorded:
        return run
    sizes, errors, counts = _by_feature(figures.reference, error)
    digits = np.where(errors == 0, np.inf, digits_of(errors, sizes, np.inf))
    typical = errors / np.sqrt(counts)
    return replace(run, input_digits=digits.tolist(), input_rms_errors=typical.tolist())


def with_share(limit: InputLimit, table: Table, sources: Sequence[SourceShare]) -> InputLimit:
    """Storing the input is the arithmetic's doing, unless the input has a format of its own."""
    error = InputError.of(table)
    own = ("noise", "input") if error and error.rules else ("noise",)
    share = math.fsum(each.share for each in sources if each.source in own)
    alone = InputError.alone_in(table) is not None
    return replace(limit, share=1.0 if alone else min(share, _NEARLY_ALL))


def _by_feature(reference: ReferenceModel, error: InputError) -> tuple[Array, Array, Array]:
    """Over all samples: the norms of each feature's values and of their errors, and their count."""
    model, program = reference.model, reference.program
    job = partial(_batch_by_feature, simulation_of(reference, error.table(reference.graph)))
    batches = program.batches(model.evaluations)
    parts = np.array([*reference.executor.map(job, model, program, batches, "Measuring the input")])
    return np.hypot.reduce(parts[:, 0]), np.hypot.reduce(parts[:, 1]), parts[:, 2].sum(0)


@np.errstate(all="ignore")
def _batch_by_feature(simulation: Simulation, batch: Batch) -> Array:
    graph, stored = batch.model.graph, stored_inputs(simulation.program)
    feed, samples = batch.feed(), len(batch.model.samples_in(batch.evaluations))
    erring = simulation.run_until([node.index for node in stored], feed, batch.evaluations.start)
    rows = []
    for node in stored:
        clean = feed[graph.ancestors([node.index])[0].index]
        count, values = feature_shape(node, graph.rows)
        clean = clean if np.iscomplexobj(clean) else clean.astype(np.float64)
        both = np.array([clean.real, deviation(erring[node.index], clean)])
        both = both.reshape(2, -1, count, values)[:, :samples]  # any more fill a fixed batch
        sizes = norms(np.ascontiguousarray(both.swapaxes(1, 2)), 2 * count).reshape(2, count)
        rows.append(np.vstack([sizes, np.full(count, both[0].size // count)]))
    return np.hstack(rows)


def _feature_names(reference: ReferenceModel) -> list[str] | None:
    """A table's columns, or `image[0]` and so on where there are several inputs."""
    graph, stored = reference.graph, stored_inputs(reference.program)
    if len(graph.inputs) == 1:
        return list(reference.model.features) or None
    names = {index: name for name, index in graph.inputs.items()}
    found = []
    for node in stored:
        name = names[graph.ancestors([node.index])[0].index]
        count, _ = feature_shape(node, graph.rows)
        found += [name] if node.shape == (graph.rows,) else [f"{name}[{i}]" for i in range(count)]
    return found


def _input_limit(figures: RunFigures, caps: Array, point: int) -> InputLimit | None:
    prediction, (start, alone) = figures.prediction, declared_digits(figures, caps)[[0, point]]
    if not prediction or math.isinf(start):
        return None
    bits = None
    if 0 < (allowed := _HARMLESS * prediction.features.sum()) < math.inf and prediction.uniform:
        needed = UNIFORM_BITS + math.log(prediction.uniform / allowed, 4)
        bits = max(math.ceil(needed), _FEWEST_BITS) if math.isfinite(needed) else None
    digits_out = float(min(alone, caps[point]))
    return InputLimit(
        digits_in=float(start), digits_out=digits_out, share=1.0, arithmetic_bits=bits
    )


def _gains(reference: ReferenceModel, errors: Array | None) -> list[float | None]:
    """The mean square error of a point's values, over that of the input's."""
    values = np.array([max(point.size, 1) for point in reference.points])
    if errors is None:
        return [None] * len(values)
    sizes = norms(errors, len(values)) / np.sqrt(values)
    with np.errstate(all="ignore"):
        return [float(gain) if math.isfinite(gain) else None for gain in (sizes / sizes[0]) ** 2]
