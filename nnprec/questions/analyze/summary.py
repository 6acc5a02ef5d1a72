"""Turns what a sweep learned about one precision into the report's figures."""

import math
from collections import Counter
from dataclasses import fields, replace
from typing import get_args

import numpy as np

from nnprec.engine.cost import total_bytes
from nnprec.graph.movement import MOVEMENT
from nnprec.measure.batches import Reading, Sweep
from nnprec.measure.features import feature_axes, unless_switched_off_by_axis
from nnprec.numerics.arrays import Array
from nnprec.numerics.digits import digits, digits_of
from nnprec.numerics.norms import norms
from nnprec.precision.keys import resolve
from nnprec.precision.table import Table
from nnprec.questions.analyze.tolerance import tolerance
from nnprec.reference.model import Point, ReferenceModel
from nnprec.results import (
    MOST_LISTED_FEATURES,
    IntegerOutput,
    LayerResult,
    Magnitudes,
    Omission,
    OutputResult,
    Run,
    SourceShare,
)

_MOVING = {"cast", *MOVEMENT}


def summarize(subject: ReferenceModel, found: Sweep, reading: Reading, caps: Array) -> Run:
    """The run without its findings and shares, which need these figures first."""
    table, count = reading.simulation.table, len(subject.layers)
    usual = Counter(keys.storage for keys in table.layers).most_common(1)[0][0]
    shared = resolve(table.precision.keys, declared=usual)
    results = _predicted(subject, found, reading, caps)
    if found.measured:
        results = _measured(subject, reading, results, caps, shared.storage.digits)
    outputs = [
        _output(subject, found, reading, position, result, float(caps[count + position]))
        for position, result in enumerate(results[count:])
    ]
    return Run(
        dtype=table.precision.dtype,
        label=table.precision.label,
        precision=shared.keys(),
        layer_precision=_keys_by_glob(table),
        format_digits=shared.storage.digits,
        bytes=total_bytes(subject.program, table.layers),
        layers=results[:count],
        output=min(outputs, key=kept_digits),
        outputs=outputs,
        integer_outputs=_integer_outputs(subject, reading) if found.measured else [],
        sources=[],
        findings=[],
    )


def kept_digits(layer: LayerResult) -> float:
    """As measured, or else as predicted."""
    return (layer.predicted_digits or 0.0) if layer.digits is None else layer.digits


def with_shares(run: Run, sources: list[SourceShare]) -> Run:
    by_layer: Counter[str] = Counter()
    for source in sources:
        by_layer.update({source.layer: source.share})
    layers = [replace(layer, error_share=float(by_layer[layer.name])) for layer in run.layers]
    outputs = [replace(output, error_share=float(by_layer[output.name])) for output in run.outputs]
    output = min(outputs, key=kept_digits)
    return replace(run, layers=layers, outputs=outputs, output=output, sources=sources)


def _predicted(
    subject: ReferenceModel, found: Sweep, reading: Reading, caps: Array
) -> list[LayerResult]:
    graph, table = subject.graph, reading.simulation.table
    computing = {n.layer for n in subject.program.nodes if n.args and n.op not in _MOVING}
    spreads = reading.echoes / np.sqrt([max(subject.size(point), 1) for point in subject.points])
    with np.errstate(all="ignore"):
        gains = (spreads / spreads[0]) ** 2
    return [
        LayerResult(
            name=graph.layers[point.layer].name,
            type=graph.layers[point.layer].type,
            module=graph.layers[point.layer].module,
            moves_only=point.layer > 0 and point.layer not in computing,
            storage=table.layers[point.layer].storage.name,
            predicted_digits=digits(error, norm, cap),
            noise_gain=float(gain) if math.isfinite(gain) else None,
            left_out=_left_out(found, point),
            magnitudes=_magnitudes(subject, found, table, point),
        )
        for point, error, norm, cap, gain in zip(
            subject.points, reading.predicted, found.norms, caps, gains, strict=True
        )
    ]


def _measured(
    subject: ReferenceModel, reading: Reading, results: list[LayerResult], caps: Array, ideal: float
) -> list[LayerResult]:
    estimates = reading.tally.digits(caps)
    worst = np.minimum(digits_of(reading.tally.worst_samples[0][:, 0], 1.0, np.inf), caps)
    lost = [max(ideal - estimate.value, 0.0) for estimate in estimates]
    largest = np.where(reading.tally.nonfinite, np.inf, reading.largest_errors)
    per_sample = np.array([subject.size(point) for point in subject.points]) / subject.graph.rows
    left_out = [sum(result.left_out.values()) for result in results]
    judged = np.maximum(per_sample * subject.model.samples.count - left_out, 1)
    rms = norms(reading.tally.error, len(results)) / np.sqrt(judged)
    lost_in = {point.layer: loss for point, loss in zip(subject.layers, lost, strict=False)}
    inherited = dict.fromkeys(range(len(subject.graph.layers)), 0.0)
    for node in subject.program.nodes:
        for arg in subject.program.results.intersection(node.args):
            source = subject.graph.nodes[arg].layer
            if source != node.layer:
                inherited[node.layer] = max(inherited[node.layer], lost_in[source])
    return [
        replace(
            result,
            digits=estimate.value,
            digits_interval=estimate.interval,
            digits_stderr=estimate.stderr,
            worst_sample_digits=float(worst[i]),
            max_abs_error=float(largest[i]),
            rms_error=float(rms[i]),
            lost_digits=lost[i],
            added_lost_digits=lost[i] - inherited[subject.points[i].layer],
            nonfinite_samples=int(reading.tally.nonfinite[i]),
        )
        for i, (result, estimate) in enumerate(zip(results, estimates, strict=True))
    ]


def _output(
    subject: ReferenceModel,
    found: Sweep,
    reading: Reading,
    position: int,
    layer: LayerResult,
    cap: float,
) -> OutputResult:
    inherited = {field.name: getattr(layer, field.name) for field in fields(layer)}
    output = OutputResult(**inherited, tensor=subject.outputs[position].tensor or "")
    if not found.measured:
        return output
    tally = reading.outputs[position]
    axes = feature_axes(subject.graph.nodes[subject.outputs[position].nodes[0]], subject.graph.rows)
    against = unless_switched_off_by_axis(axes, found.features[position])
    features = digits_of(tally.feature_errors, against, cap)
    listed = len(tally.column_peaks) <= MOST_LISTED_FEATURES
    agreement = tally.agreement()
    return replace(
        output,
        worst_sample=int(reading.tally.worst_samples[1][len(subject.layers) + position, 0]),
        worst_feature_digits=float(features[:-1].min()) if axes else layer.digits,
        feature_max_abs_errors=tally.column_peaks.tolist() if listed else None,
        agreement=agreement.value if agreement else None,
        agreement_interval=agreement.interval if agreement else None,
        agreement_stderr=agreement.stderr if agreement else None,
        tolerance=tolerance(subject, reading, position) if kept_digits(layer) >= 1 else None,
    )


def _integer_outputs(subject: ReferenceModel, reading: Reading) -> list[IntegerOutput]:
    cap = subject.reference.arithmetic.digits
    found = []
    for point, tally in zip(subject.integer_outputs, reading.labels, strict=True):
        quantity = point.tensor in subject.model.levels and tally.has_digits
        found.append(
            IntegerOutput(
                name=subject.graph.layers[point.layer].name,
                tensor=point.tensor or "",
                agreement=1 - tally.harm(quantity=False),
                digits=digits(tally.error, tally.reference, cap) if quantity else None,
                max_abs_error=tally.largest if quantity else None,
            )
        )
    return found


def _left_out(found: Sweep, point: Point) -> dict[Omission, int]:
    counts = {x: sum(found.left_out[index, x] for index in point.nodes) for x in get_args(Omission)}
    return {reason: round(count) for reason, count in counts.items() if count}


def _magnitudes(
    subject: ReferenceModel, found: Sweep, table: Table, point: Point
) -> Magnitudes | None:
    if not point.nodes or not (quantiles := subject.quantiles[point.nodes[0]]):
        return None
    storage = table.layers[point.layer].storage
    return Magnitudes(
        low=quantiles[0],
        median=quantiles[1],
        high=max(quantiles[1], *(found.peaks.get(index, 0.0) for index in point.nodes)),
        format_smallest=storage.smallest,
        format_smallest_normal=storage.smallest if storage.fixed else storage.smallest_normal,
        format_largest=storage.largest,
    )


def _keys_by_glob(table: Table) -> dict[str, dict[str, str | bool]]:
    """What each layer rule resolves to, in the first layer where it wins."""
    found: dict[str, dict[str, str | bool]] = {}
    for layer, keys in zip(table.graph.layers, table.layers, strict=True):
        glob = table.precision.rule_for(layer.name, layer.module)
        if glob is not None and glob not in found:
            found[glob] = keys.keys()
    return found
