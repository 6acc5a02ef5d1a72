"""All that findings say. Each kind has a function that gives its `Words`, and decides nothing."""

import math
from typing import NamedTuple

from nnprec.diagnose.hazards import Hazard, stored_in
from nnprec.diagnose.naming import (
    capitalised,
    is_naive,
    is_our_formula,
    largest_value,
    lookup_of,
    number,
    percent,
    scale_name,
    smallest_value,
    step_name,
    subject,
    table_name,
)
from nnprec.diagnose.ranges import HEADROOM, fixed_format, format_at
from nnprec.diagnose.remedies.fixed_point import more_integer_bits, spelt
from nnprec.diagnose.severity import digits_kept, nonfinite_samples
from nnprec.diagnose.suspects import Cause
from nnprec.errors import counted, listed
from nnprec.graph.nodes import Graph, Node, Role, Trait
from nnprec.numerics.formats import FLOAT32, FLOAT64, Format
from nnprec.precision.rules import LookUp, Quantize, Round, Shifted
from nnprec.precision.table import Table
from nnprec.results import (
    Code,
    Finding,
    Harm,
    IntegerOutput,
    LostFeature,
    OutputResult,
    Run,
    Severity,
)

NO_CURE = "No wider format helps."
STAY_IN_DOMAIN = "an epsilon or a clamp that keeps the operand in its domain"
STAY_OFF_LIMIT = "a clamp just inside the limit, or a formula that starts from the logits"


class Words(NamedTuple):
    message: str
    remedy: str = ""  # the diagnosis gives one to each finding that has a harm
    risks_gradients: bool = False

    def finding(
        self, code: Code, severity: Severity, layer: str, harm: Harm | None = None
    ) -> Finding:
        return Finding(code=code, severity=severity, layer=layer, harm=harm, **self._asdict())


# The cache


class Outliers(NamedTuple):
    cast: Node
    head: int
    channels: list[int]  # the largest first
    peak: float
    ratio: float  # of the largest channel's typical size to the median channel's
    cost: float  # the factor by which they raise the other channels' error


def outlier_channels(table: Table, found: Outliers, share: float, whole: float) -> Words:
    """`share` is of this part of one layer's cache, and `whole` of all the caches."""
    part, many = found.cast.attrs["part"], len(found.channels) > 1
    format = dict(table.layers[found.cast.owner].cache)[part]
    channels = listed([*map(str, found.channels)], 4)
    who = f"channels {channels} reach" if many else f"channel {channels} reaches"
    return Words(
        f"In head {found.head} of the cached {part}, {who} {number(found.peak)}, and "
        f"{'are up to' if many else 'is'} {number(found.ratio)} times as large as the median "
        f"channel. That sets the scale of {format.name}, and multiplies the other channels' error "
        f"by {number(found.cost)}. This layer's {part} have a share of {percent(share)}, and the "
        f"whole cache has {percent(whole)}."
    )


def with_wider_cache(advice: str, left: float, of_logits: bool) -> str:
    what = "KL divergence" if of_logits else "error's variance"
    return f"{advice} That removes {percent(1 - left)} of the {what}."


# Causes


def cause(table: Table, cause: Cause, run: Run, samples: int) -> Words:
    """Its remedy is any change to the network or its data, which no setting can try."""
    if math.isinf(cause.error):
        effect = f"The output is NaN or infinite{how_often(run, samples, 'samples')}."
    else:
        whose = f"The output of sample {cause.sample}" if samples > 1 else "The output"
        instead = f" instead of {digits_kept(cause.ordinary):.1f}" if cause.ordinary < 1 else ""
        effect = f"{whose} keeps {digits_kept(cause.error):.1f} digits{instead}."
    if cause.others and cause.hazard.too_large:
        effect += f" It happens again in {counted(cause.others, 'later layer')}."
    change = untried_change(table, cause.hazard)
    return Words(f"{evidence(table, cause.hazard)}. {effect}", not_tried(change))


def not_tried(change: str) -> str:
    return f"Not tried: {change}." if change else ""


def how_often(run: Run, count: int, noun: str) -> str:
    """Of a result that is not finite, among so many samples or batches."""
    broken = nonfinite_samples(run)
    return f" in {broken:,} of {count:,} {noun}" if count > 1 and broken else ""


def evidence(table: Table, hazard: Hazard) -> str:
    """What happened at the step, as a sentence without its full stop."""
    graph, node, size = table.graph, hazard.node, number(hazard.size)
    step, layer, format = subject(graph, node), graph.layers[node.layer], format_at(table, node)
    match hazard.code:
        case "cancellation":
            return f"{step} cancels: its terms are {size} times its value, and their errors remain"
        case "amplification":
            return f"{step} magnifies its operand's relative error {size} times"
        case "decision_flip":
            where = f"{layer.name} ({layer.type})"
            return f"{step} in {where} comes out differently from the reference's"
        case "stagnation" if hazard.is_stall:
            return (
                f"A running total stops changing in {format.name}: {hazard.size:.0%} of its "
                "updates, in this step and those that follow, are so small that they round away"
            )
        case "stagnation" if stored := stored_in(table.rules.get(node.index)):
            return (
                f"The kernel of {layer.type} keeps its running sums in {stored.name}, where small "
                f"terms round away, and is off by {hazard.size:.0%}"
            )
        case "stagnation":
            return (
                f"{step} stops growing in {format.name}: terms too small to change it "
                f"make up {hazard.size:.0%} of the true total"
            )
        case "saturation" if hazard.pole:
            own = hazard.pole.layer == node.layer
            where = "a later step of its own" if own else graph.layers[hazard.pole.layer].name
            storage = table.layers[node.layer].storage.name
            return f"{layer.name} rounds to exactly {size} in {storage}, onto a pole of {where}"
        case "invalid" if hazard.masked_row:
            return "Every value of a row is masked by minus infinity, which leaves only NaN"
        case "invalid":
            step = layer.type if is_our_formula(graph, node.layer) else step
            return f"{step} makes a NaN or an infinity from finite values"
    return _too_large(table, hazard) if hazard.too_large else _too_small(table, hazard)


def _too_large(table: Table, hazard: Hazard) -> str:
    node, size = hazard.node, number(hazard.size)
    step, format = subject(table.graph, node), format_at(table, node)
    rule = table.rules.get(node.index)
    if isinstance(rule, LookUp):
        return f"{table_name(table, node)} is too narrow: its input reaches {size} in size"
    if isinstance(rule, Shifted):
        return f"{step} reaches {size}, past what {format.name} holds with the input's `shifts`"
    if isinstance(rule, Quantize):
        return f"{step} reaches {size}, past what {rule.format.name}'s scale was calibrated for"
    if fixed_format(table, node):
        name = spelt(table, node.layer, format, "storage")
        fate = "wraps around" if rule and rule.rounding.wrap else "is clamped"
        if hazard.negative:
            return f"{step} falls to -{size} in {name}, which has no sign, and {fate}"
        span = f"{name}'s range, {number(format.lowest)} to {number(format.largest)}"
        if hazard.size <= format.largest:
            return f"{step} leaves {span}, on the way, and {fate}"
        return f"{step} reaches {size} in size, past {span}, and {fate}"
    reach = f"reaches {size}," if format.largest < hazard.size < math.inf else "goes"
    clamped = ", and is clamped" if hazard.code == "saturation" else ""
    return f"{step} {reach} past {largest_value(format)}{clamped}"


def _too_small(table: Table, hazard: Hazard) -> str:
    graph, node, size = table.graph, hazard.node, number(hazard.size)
    rule, format = table.rules.get(node.index), format_at(table, node)
    if node.role == Role.CODES:
        return f"Values round to zero beside {scale_name(graph, node)}"
    if isinstance(rule, LookUp):
        return f"{table_name(table, node)} is too coarse: inputs up to {size} get the entry for 0"
    if isinstance(rule, Quantize):
        step = step_name(graph, node)
        return f"Values of {step} up to {size} round to zero beside {rule.format.name}'s scale"
    falls = subject(graph, node) + (f" falls to {size}" if hazard.size else " vanishes")
    if hazard.pole:
        root = graph.layers[hazard.pole.layer].name
        return f"{falls} and rounds to 0, where the slope of {root} is infinite"
    if hazard.size < format.smallest:
        return f"{falls}, below {smallest_value(format)}"
    return f"{falls}, below {format.name}'s smallest normal value, {number(format.smallest_normal)}"


def untried_change(table: Table, hazard: Hazard) -> str:
    node, rule = hazard.node, table.rules.get(hazard.node.index)
    match hazard.code:
        case "saturation" if hazard.pole:
            return STAY_OFF_LIMIT
        case "invalid" if hazard.masked_row:
            return "a large finite mask, or a position of each row left unmasked"
        case "invalid":
            return STAY_IN_DOMAIN
        case "cancellation" if Trait.ONE_PASS in node.traits:
            return "the two-pass variance (variant: two_pass)"
        case _ if isinstance(rule, LookUp):
            return f"{'a larger `range`' if hazard.too_large else 'more `entries`'} for the table"
        case "saturation" if isinstance(rule, Shifted):
            return "more integer bits, or other `shifts`"
        case "saturation" if isinstance(rule, Quantize):
            return "scales from samples that cover these values (--calibration FILE)"
        case "overflow" | "underflow" if node.op != "cast" and is_naive(table.graph, node.layer):
            return "the stable form (variant: stable)"
    return ""


def growing_errors(loss: Harm, ordinary: float, long_sums: bool) -> Words:
    growth = "add up over its long sums" if long_sums else "grow on the way to the output"
    whose = "The output" if loss.part == "output" else "The worst sample"
    return Words(
        f"This layer's rounding errors {growth}. {whose} keeps {loss.digits:.1f} digits, "
        f"where one rounding leaves {ordinary:.1f}."
    )


def coarse_table(table: Table, node: Node, error: float, without: float) -> Words:
    return Words(
        f"{table_name(table, node)} is too coarse: its entries are "
        f"{number(lookup_of(table, node).step)} apart. The worst sample keeps "
        f"{digits_kept(error):.1f} digits, and {digits_kept(without):.1f} with the true function.",
        "Not tried: more `entries` for the table, or a smaller `range`.",
    )


# Symptoms


def changed_integers(output: IntegerOutput) -> Words:
    if output.digits is None:
        return Words(f"{1 - output.agreement:.0%} of the values of {output.tensor} change.")
    return Words(f"The whole numbers of {output.tensor} keep {output.digits:.1f} digits.")


def lost_feature(output: OutputResult, worst: LostFeature, count: int, among: int) -> Words:
    others = f", and {count - 1:,} more of the {among:,} fall short too" if count > 1 else ""
    return Words(
        f"{worst.name.capitalize()} keeps {worst.digits:.1f} digits, "
        f"while the output as a whole keeps {output.digits:.1f}{others}.",
        "None is needed, unless something depends on these small values.",
    )


def nonfinite_layer(run: Run, samples: int) -> Words:
    first = next(layer.name for layer in run.layers if layer.nonfinite_samples)
    outputs = f"{nonfinite_samples(run):,} of {samples:,} outputs"
    return Words(f"{first} is NaN or infinite, and so are {outputs}.")


def lost_sample(loss: Harm, whole: float) -> Words:
    return Words(f"The worst sample keeps {loss.digits:.1f} digits, and the whole {whole:.1f}.")


def from_the_input(symptom: str) -> Words:
    return Words(
        f"{symptom} That is so even in exact arithmetic.",
        "No format helps: the input must be measured more finely, or the network changed.",
    )


def mostly_from(finding: Finding, layer: str) -> str:
    return f"{finding.message} Rounding in {layer} does most of it."


def caused_by(symptom: Finding, cause: Finding) -> str:
    where = "" if cause.layer == symptom.layer else f"The cause is in {cause.layer}."
    return sentences(symptom.message, where, cause.message)


def inside(finding: Finding) -> str:
    return f"{finding.message} This happens in {finding.layer}."


# Risks and notes

# Their slopes overflow with them. A kernel such as a sigmoid's has a gradient of its own.
_EXPONENTIALS = ("exp", "expm1", "exp2", "sinh", "cosh")


def passed_limit(table: Table, hazard: Hazard, tested: bool) -> Words:
    """An infinite slope does no harm until the backward pass multiplies it by 0."""
    happened = evidence(table, hazard)
    whom = "the loss and the gradients" if table.graph.is_step else "the output"
    if not tested:
        message = f"{happened}. What it costs {whom} was not tested."
        return Words(message, "`nnprec analyze` tests it.")
    function = exponential(table.graph, hazard)
    if table.graph.is_step or not (function or hazard.pole):
        return Words(f"{happened}. With these inputs it costs {whom} little.", "None is needed.")
    change = f"clamp the operand of {function}" if function else "add an epsilon before the root"
    return Words(
        f"{happened}. It is harmless in the forward pass, but the gradient may be NaN.",
        f"To train, {change}. --gradients tests the backward pass.",
        risks_gradients=True,
    )


def exponential(graph: Graph, hazard: Hazard) -> str:
    """The function's name, if the hazard is the overflow of one."""
    function = graph.layers[hazard.node.layer].type.lower()
    return function if hazard.code == "overflow" and function in _EXPONENTIALS else ""


def low_headroom(table: Table, hazard: Hazard) -> Words:
    format, step = format_at(table, hazard.node), step_name(table.graph, hazard.node)
    name, change = format.name, "scale its values down"
    roomy = [x for x in (FLOAT32, FLOAT64) if x.largest > HEADROOM * format.largest]
    if format.fixed:
        name = spelt(table, hazard.node.layer, format, "storage")
        change = f"it needs {more_integer_bits(table, hazard)}"
    elif roomy:
        change += f" or keep this layer in {roomy[0].name}"
    return Words(
        f"Only a factor of {format.largest / hazard.size:.1f} is left before {step}, "
        f"now {number(hazard.size)}, overflows {name}.",
        f"If larger inputs can occur, {change}.",
    )


def hidden_wraparound(table: Table, hazard: Hazard, wrapped: float) -> Words:
    return Words(
        f"{evidence(table, hazard)}. Hardware that wraps around instead would leave "
        f"the worst sample {digits_kept(wrapped):.1f} digits.",
        f"Make sure that it saturates. Otherwise it needs {more_integer_bits(table, hazard)}.",
    )


def lowest_constant(graph: Graph, node: Node, rule: Round, others: int) -> Words:
    format = rule.rounding.format
    also = f", here and in {counted(others, 'more layer')}" if others else ""
    return Words(
        f"{subject(graph, node)} holds the limit of the file's type, {number(rule.extreme)}, "
        "which stands for finfo(dtype).min or max. "
        f"It was taken as {format.name}'s, {number(format.largest)}{also}.",
        "None is needed, unless a converter casts this constant without clamping it.",
    )


def tied_scores(ones: float, format: Format, agreement: float, advice: str) -> Words:
    return Words(
        f"{ones:.0%} of the scores are exactly 1 in {format.name}, so they tie: "
        f"the largest stays the same in only {agreement:.0%} of the vectors.",
        f"{advice} The logits keep their order: rank by those if you can.",
    )


def untied(remedy: str, agreement: float) -> str:
    return f"{remedy} The largest then stays the same in {agreement:.0%}."


def still_tied(wider: Format) -> str:
    return f"They tie in {wider.name} too."


def missed_prediction(predicted: float, measured: float, others: int) -> Words:
    later = f"; {others} later layers differ too" if others > 1 else ""
    return Words(
        f"{predicted:.2f} digits were predicted and {measured:.2f} measured{later}.",
        "Go by the measurement. The prediction takes roundings as independent, so it "
        "misses where many values round the same way.",
    )


# Converted files


def coarse_scale(graph: Graph, codes: Node, lost: float) -> Words:
    scale = capitalised(scale_name(graph, codes))
    return Words(
        f"{scale} is too coarse: {lost:.0%} of the values round to zero.",
        "Leave that node out of the quantisation (nodes_to_exclude), or give values of different "
        "sizes, such as boxes and scores, tensors and scales of their own.",
    )


def narrow_scale(graph: Graph, codes: Node, reach: float, low: float, high: float) -> Words:
    return Words(
        f"The original's values reach {number(reach)} in size, but "
        f"{scale_name(graph, codes)} clips them to {number(low)} to {number(high)}.",
        "Quantise again, with calibration samples that cover these values.",
    )


def changed_layer(graph: Graph, twin: Node, kept: float, quantised: bool) -> Words:
    name = graph.layers[twin.layer].name
    before = [layer.name for layer in graph.layers if layer.part_of == name]
    if before and not quantised:  # if it is, those layers are only the parts of one kernel
        what = f"This layer, or {listed(before, limit=3)} before it, differs from the original"
    elif twin.attrs["source"] == "weights":
        what = "This layer's weights differ from the original's"
    else:
        what = "This layer's formula differs from the original's"
    return Words(
        f"{what}: even with exact inputs, its result keeps {kept:.1f} digits.",
        "Leave this layer out of the conversion, or give it a scale for each channel.",
    )


def spread_out(harm: Harm) -> Words:
    return Words(
        f"The worst sample keeps {harm.digits:.1f} digits, and no one layer is to blame.",
        "Leave the layers with the largest shares out of the conversion.",
    )


def quantised_mask(size: float) -> Words:
    return Words(
        "The scores before a softmax round to zero, beside a scale that spans their mask.",
        f"A mask of -{number(size)} is quantised. Use a smaller constant, such as -30, and "
        "quantise again. Or leave the steps from the mask to the softmax out of the quantisation "
        "(nodes_to_exclude).",
    )


def sentences(*parts: str) -> str:
    return " ".join(filter(None, parts))
