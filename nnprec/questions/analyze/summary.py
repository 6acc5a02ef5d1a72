"""Turns what was measured and predicted for one precision into the report's figures."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import fields, replace
from typing import get_args

import numpy as np

from nnprec.diagnose.figures import RunFigures
from nnprec.diagnose.tensors import with_tensor_shares
from nnprec.engine.checkpoint import Checkpoint
from nnprec.engine.cost import cache_bytes, total_bytes
from nnprec.engine.model import is_one_probability
from nnprec.graph.cache import caches
from nnprec.graph.flow import downstream
from nnprec.graph.tiles import whole_results
from nnprec.harm import is_broken, is_judged
from nnprec.measure.features import feature_axes, weak_features
from nnprec.measure.gradients import GradientStats
from nnprec.measure.measurement import Measurement, RunErrors
from nnprec.measure.vectors import VectorStats, health_of
from nnprec.numerics.arrays import Array
from nnprec.numerics.digits import digits, digits_of
from nnprec.numerics.formats import EXACT, Format
from nnprec.numerics.norms import norms
from nnprec.precision.cache import CACHE_KEY, UNROUNDED
from nnprec.precision.keys import resolve
from nnprec.precision.modes import CPU
from nnprec.precision.table import Table
from nnprec.predict.prediction import Prediction
from nnprec.questions.analyze.input_figures import (
    declared_digits,
    with_gains,
    with_input_figures,
    with_share,
)
from nnprec.reference.model import ReferenceModel
from nnprec.reference.points import Point
from nnprec.results import (
    MOST_LISTED_FEATURES,
    Breakdown,
    IntegerOutput,
    LayerResult,
    Magnitudes,
    Omission,
    OutputResult,
    Run,
    SourceShare,
)


def summarize(figures: RunFigures, caps: Array) -> Run:
    """The run without its findings, shares and tolerances, which need these figures first.

    `caps` are the reference's own digits, by point.
    """
    reference, errors, table = figures.reference, figures.errors, figures.simulation.table
    count, left_by_input = len(reference.points.layers), declared_digits(figures, caps)
    usual = Counter(keys.storage for keys in table.layers).most_common(1)[0][0]
    shared = resolve(table.precision.keys, declared=usual)
    ideal = _left_by_format(figures, shared.storage, caps)
    start = min(ideal, float(left_by_input[0]), _left_by_conversion(figures))

    results = _described(reference, figures.measurement, table)
    if figures.prediction and figures.prediction.forward:
        results = _predicted(reference, table, figures.prediction, results, caps)
    if errors:
        # An exact layer has the reference's digits, which differ from layer to layer.
        starts = np.minimum(start, caps) if shared.storage == EXACT else np.full_like(caps, start)
        results = _measured(reference, errors, results, caps, starts)
    results = with_gains(figures, results)
    outputs = [
        _output(figures, position, result, float(caps[count + position]))
        for position, result in enumerate(results[count:])
    ]
    run = Run(
        dtype=table.precision.dtype,
        label=table.precision.label,
        qualifier=table.precision.qualifier,
        on_cpu=table.precision.keys.get("device") == CPU,
        precision=shared.keys(),
        layer_precision=_keys_by_glob(table),
        scaled=any(keys.scaled for keys in table.layers),
        format_digits=ideal,
        start_digits=start,
        ordinary_digits=min(figures.ordinary_digits, *left_by_input[count:].tolist()),
        bytes=total_bytes(reference.program, table.layers),
        weight_bytes=total_bytes(reference.program, table.layers, results=False),
        cache_bytes=cache_bytes(table.graph, table.layers),
        layers=results[:count],
        output=worst_of(outputs),
        outputs=outputs,
        integer_outputs=_integer_outputs(reference, errors) if errors else [],
        sources=[],
        tensors=[*reference.model.tensors],
        findings=[],
    )
    return with_input_figures(figures, _with_stored_bytes(reference.model.checkpoint, run), caps)


def _with_stored_bytes(checkpoint: Checkpoint, run: Run) -> Run:
    """Quantised weights stay as they are stored, whatever the dtype of the results."""
    if checkpoint.code_bits is None:
        return run
    stored = sum(tensor.bytes for tensor in checkpoint.tensors.values())
    return replace(run, bytes=run.bytes - run.weight_bytes + stored, weight_bytes=stored)


def kept_digits(layer: LayerResult) -> float:
    """As measured, or else as predicted."""
    return (layer.predicted_digits or 0.0) if layer.digits is None else layer.digits


def worst_of(outputs: Sequence[OutputResult]) -> OutputResult:
    return min(outputs, key=lambda x: (not is_judged(x), kept_digits(x)))


def with_shares(figures: RunFigures, run: Run, sources: list[SourceShare]) -> Run:
    by_layer: Counter[str] = Counter()
    for source in sources:
        by_layer.update({source.layer: source.share})
    layers = [replace(layer, error_share=float(by_layer[layer.name])) for layer in run.layers]
    outputs = [replace(output, error_share=float(by_layer[output.name])) for output in run.outputs]
    output = worst_of(outputs)
    limit = run.input_limit and with_share(run.input_limit, figures.simulation.table, sources)
    run = replace(run, tensors=with_tensor_shares(figures.reference.model, sources))
    return replace(
        run, layers=layers, outputs=outputs, output=output, sources=sources, input_limit=limit
    )


def _left_by_format(figures: RunFigures, storage: Format, caps: Array) -> float:
    """The digits that one rounding leaves, from which losses count."""
    points, table = figures.reference.points, figures.simulation.table
    if storage == EXACT:  # the narrowest format that is set, if any is
        rules = (rule for i, rule in table.rules.items() if table.graph.nodes[i].layer)
        exact = float(caps[points.at_outputs].min())
        return min([exact, *(rule.rounding.format.digits for rule in rules)])
    if not storage.fixed:
        return storage.digits
    kept = [
        _left_by_step(format.smallest, point, norm)
        for point, norm in zip(
            points.outputs, figures.measurement.norms[points.at_outputs], strict=True
        )
        if (format := table.layers[point.layer].storage).fixed
    ]
    return max(min(kept), math.ulp(0)) if kept else storage.digits


def _left_by_conversion(figures: RunFigures) -> float:
    """Against an original: what one rounding of the outputs to the file's narrowest type leaves."""
    model, points, found = figures.reference.model, figures.reference.points, figures.measurement
    if not model.original:
        return math.inf
    kept = [x.storage.digits for x in figures.simulation.table.layers if not x.storage.fixed]
    if bits := model.code_bits:  # which span -peak to peak
        for point, norm in zip(points.outputs, found.norms[points.at_outputs], strict=True):
            peak = max(found.peaks.get(index, 0.0) for index in point.nodes)
            kept.append(_left_by_step(2 * peak / 2**bits, point, norm))
    return min(kept, default=math.inf)


def _left_by_step(step: float, point: Point, norm: float) -> float:
    """log10(rms / (step / sqrt(12)))."""
    return digits(step * math.sqrt(point.values / 12), norm, math.inf)


def _described(reference: ReferenceModel, found: Measurement, table: Table) -> list[LayerResult]:
    layers = reference.graph.layers
    computing = {n.layer for n in reference.program.nodes if n.args and not n.primitive.copies}
    return [
        LayerResult(
            name=layers[point.layer].name,
            type=layers[point.layer].type,
            module=layers[point.layer].module,
            moves_only=point.layer > 0 and point.layer not in computing,
            backward=layers[point.layer].backward,
            line=layers[point.layer].line,
            storage=table.layers[point.layer].storage.name,
            left_out=_left_out(found, point),
            magnitudes=_magnitudes(reference, found, table, point),
        )
        for point in reference.points
    ]


def _predicted(
    reference: ReferenceModel,
    table: Table,
    prediction: Prediction,
    results: list[LayerResult],
    caps: Array,
) -> list[LayerResult]:
    kept = digits_of(prediction.relative_errors, 1.0, np.inf)
    below, above = prediction.offsets(reference.model.samples.count)
    figures = np.clip([kept, kept - below, kept + above], 0, caps).T.tolist()
    live, past = reference.program.live, [np.isinf(x).any() for x in prediction.errors]
    decided = downstream(live, prediction.decided, lambda _: True)
    # A value that wraps changes its sign, so even a ReLU with no slope there passes it on.
    wrapping = (x for i, x in enumerate(reference.points) if past[i] and table.layers[x.layer].wrap)
    wrapped = downstream(live, (i for point in wrapping for i in point.nodes), lambda _: True)
    # A backward pass is linear in its gradients, however few digits they keep.
    broken = [*map(is_broken, kept + above)]
    linear = not any(x and not own.backward for x, own in zip(broken, results, strict=True))

    def with_prediction(i: int, result: LayerResult) -> LayerResult:
        digits, low, high = figures[i]
        breakdown: Breakdown | None = None
        if past[i] or not wrapped.isdisjoint(reference.points[i].nodes):
            breakdown = "range"
        elif not decided.isdisjoint(reference.points[i].nodes):
            breakdown = "decision"
        elif broken[i] and not linear:
            breakdown = "under_a_digit"
        return replace(
            result,
            predicted_digits=None if breakdown else digits,
            predicted_interval=None if breakdown else (low, high),
            beyond_first_order=breakdown,
        )

    return [with_prediction(i, result) for i, result in enumerate(results)]


def _measured(
    reference: ReferenceModel,
    errors: RunErrors,
    results: list[LayerResult],
    caps: Array,
    starts: Array,
) -> list[LayerResult]:
    estimates = errors.stats.digits(caps)
    worst = np.minimum(digits_of(errors.stats.worst_samples[0][:, 0], 1.0, np.inf), caps)
    kept = [estimate.value for estimate in estimates]
    worst = np.minimum(worst, kept)  # a small sample's yardstick must not lift it above the whole
    lost = np.maximum(starts - kept, 0.0).tolist()
    largest = np.where(errors.stats.nonfinite, np.inf, errors.largest)
    values = np.array([point.values for point in reference.points])
    left_out = [sum(result.left_out.values()) for result in results]
    judged = np.maximum(values - left_out, 1)
    rms = norms(errors.stats.error, len(results)) / np.sqrt(judged)
    means = np.where(errors.stats.nonfinite, np.inf, errors.totals / judged)
    inherited = _inherited_losses(reference, lost)
    return [
        replace(
            result,
            digits=estimate.value,
            digits_interval=estimate.interval,
            digits_stderr=estimate.stderr,
            worst_sample_digits=float(worst[i]),
            max_abs_error=float(largest[i]),
            rms_error=float(rms[i]),
            mean_error=float(means[i]),
            lost_digits=lost[i],
            added_lost_digits=lost[i] - inherited[reference.points[i].layer],
            nonfinite_samples=int(errors.stats.nonfinite[i]),
        )
        for i, (result, estimate) in enumerate(zip(results, estimates, strict=True))
    ]


def _inherited_losses(reference: ReferenceModel, lost: list[float]) -> dict[int, float]:
    """By layer, the most digits that any of its inputs had lost. `lost` is by point."""
    lost_in = {
        point.layer: loss for point, loss in zip(reference.points.layers, lost, strict=False)
    }
    inherited = dict.fromkeys(range(len(reference.graph.layers)), 0.0)
    for node in reference.program.nodes:
        for arg in node.args:
            source = reference.graph.nodes[arg].layer
            # A layer's codes carry its result, and one with no twin passes on what it was given.
            carries = arg in reference.program.results or (
                source and not reference.graph.nodes[arg].integer
            )
            if source != node.layer and carries:
                lost_there = lost_in.get(source, inherited[source])
                inherited[node.layer] = max(inherited[node.layer], lost_there)
    return inherited


def _output(figures: RunFigures, position: int, layer: LayerResult, cap: float) -> OutputResult:
    reference, found, errors = figures.reference, figures.measurement, figures.errors
    point = reference.points.outputs[position]
    inherited = {field.name: getattr(layer, field.name) for field in fields(layer)}
    output = OutputResult(**inherited, tensor=point.tensor, exempt=figures.exemption(position))
    if not errors:
        return output
    at = len(reference.points.layers) + position
    output = replace(output, worst_sample=int(errors.stats.worst_samples[1][at, 0]))
    if point.is_gradient:
        error = float(norms(errors.stats.error[at])[0])
        return _with_gradient_figures(
            output, errors.gradients[position], error, found.uncancelled[at]
        )
    stats = errors.outputs[position]
    axes = feature_axes(reference.graph.nodes[point.node], reference.graph.rows)
    against = found.features[position].against([axis.part for axis in axes])
    features = digits_of(stats.errors.features, against, cap)
    listed = len(stats.errors.column_peaks) <= MOST_LISTED_FEATURES
    agreement = stats.agreement.estimate(point.kind)
    is_lone = is_one_probability(reference.graph, output.tensor)
    if vectors := errors.vectors.get(position):
        output = _with_vector_figures(output, vectors)
    sizes, ordinary = found.features[position], figures.ordinary_digits
    weak = weak_features(reference, position, layer, ordinary, stats.errors.features, sizes)
    return replace(
        output,
        lost_feature=weak.lost() if weak else None,
        spread=found.spreads[position].value,
        worst_feature_digits=float(features[:-1].min()) if axes else layer.digits,
        feature_max_abs_errors=stats.errors.column_peaks.tolist() if listed else None,
        feature_rms_errors=stats.errors.column_sums.typical if stats.errors.column_sums else None,
        feature_mean_errors=stats.errors.column_sums.means if stats.errors.column_sums else None,
        classifies=point.kind == "logits" or stats.agreement.distribution or is_lone,
        agreement=agreement.value if agreement else None,
        agreement_interval=agreement.interval if agreement else None,
        agreement_stderr=agreement.stderr if agreement else None,
    )


def _with_gradient_figures(
    output: OutputResult, stats: GradientStats, error: float, uncancelled: float
) -> OutputResult:
    """`error` and `uncancelled` are norms."""
    output = replace(output, health=stats.health(error, uncancelled))
    if output.exempt:
        return output
    gain = stats.gain if math.isfinite(error) else None
    return replace(output, cosine=stats.cosine(error), gain=gain, underflow=stats.underflow)


def _with_vector_figures(output: OutputResult, stats: VectorStats) -> OutputResult:
    output = replace(output, health=health_of(stats, output))
    if stats.kind == "embedding":
        return replace(output, cosine=1 - float(stats.peaks.max()))
    divergence = stats.loss()
    perplexity, reference, ratio = stats.perplexities() or (None, None, None)
    return replace(
        output,
        kl_divergence=divergence.value,
        kl_divergence_interval=divergence.interval,
        perplexity=perplexity,
        reference_perplexity=reference,
        perplexity_ratio=ratio,
        logprob_error=stats.logprob_error(),
        kl_by_position=None if perplexity is None else stats.bands(),
    )


def _integer_outputs(reference: ReferenceModel, errors: RunErrors) -> list[IntegerOutput]:
    cap = reference.arithmetic.digits
    found = []
    for point, stats in zip(reference.points.integer_outputs, errors.labels, strict=True):
        quantity = point.tensor in reference.model.levels and stats.has_digits
        found.append(
            IntegerOutput(
                name=reference.graph.layers[point.layer].name,
                tensor=point.tensor,
                agreement=1 - stats.harm(quantity=False),
                digits=digits(stats.error, stats.reference, cap) if quantity else None,
                max_abs_error=stats.largest if quantity else None,
            )
        )
    return found


def _left_out(found: Measurement, point: Point) -> dict[Omission, int]:
    counts = {x: sum(found.left_out[index, x] for index in point.nodes) for x in get_args(Omission)}
    return {reason: round(count) for reason, count in counts.items() if count}


def _magnitudes(
    reference: ReferenceModel, found: Measurement, table: Table, point: Point
) -> Magnitudes | None:
    tiles = next(iter(whole_results(reference.graph, point.nodes)), ())
    if not (quantiles := [x for index in tiles if (x := reference.pilot.quantiles[index])]):
        return None
    low, median = map(float, np.median(quantiles, 0))
    storage = table.layers[point.layer].storage
    return Magnitudes(
        low=low,
        median=median,
        high=max(median, *(found.peaks.get(index, 0.0) for index in point.nodes)),
        format_smallest=storage.smallest,
        format_smallest_normal=storage.smallest if storage.fixed else storage.smallest_normal,
        format_largest=storage.largest,
    )


def _keys_by_glob(table: Table) -> dict[str, dict[str, str | bool]]:
    """What each layer rule resolves to, in the first layer where it wins and has an effect."""
    found: dict[str, dict[str, str | bool]] = {}
    precision, cached = table.precision, {cast.owner for cast in caches(table.graph)}
    for index, (layer, keys) in enumerate(zip(table.graph.layers, table.layers, strict=True)):
        if (glob := precision.rule_for(layer.name, layer.module, layer.short_line)) is None:
            continue
        if index in cached and CACHE_KEY in precision.layers[glob].keys() - found.get(glob, ()):
            found[glob] = {CACHE_KEY: UNROUNDED, **keys.keys()}
        elif glob not in found:
            found[glob] = keys.keys()
    return found
