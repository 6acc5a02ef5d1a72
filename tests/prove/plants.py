"""Mistakes to plant in a proof's rules. Each makes one term too small, and must be found."""

import inspect
import sys
import textwrap
from unittest import mock

from nnprec.prove import curves, enclosure, forms, intervals, roundings, softmax, steps

# What holds the rule, its name, a piece of its source, and what takes that piece's place.
PLANTS = {
    "to nearest": (roundings, "_last_place_error", "place / 2", "place * 0.45"),
    "directed": (roundings, "_last_place_error", "place - step", "0.9 * place - step"),
    "toward zero": (roundings, "_last_place_error", "value.low < 0", "value.high < 0"),
    "a binade": (roundings, "_last_place_error", "ldexp(0.5", "ldexp(0.25"),
    "flushing": (roundings, "_last_place_error", "rounding.flush and", "False and"),
    "saturation": (roundings, "_stored", "format.largest - value.high", "0 * value.high"),
    "wrapping": (roundings, "_stored", "if rounding.wrap", "if False"),
    "a converter": (roundings, "_quantized", "step_at(x.size) / 2", "step_at(x.size) * 0.45"),
    "clipping": (roundings, "_quantized", "quantizer.high - x.high", "0 * x.high"),
    "a table's step": (roundings, "_looked_up", "offset * rule.scale", "offset * rule.scale * 0.5"),
    "a chord": (roundings, "_interpolated", "rule.largest_error *", "0.7 * rule.largest_error *"),
    "a table's ends": (roundings, "_interpolated", "entries.max()", "0.9 * entries.max()"),
    "shifts": (roundings, "_shifted", "error.each(lambda x: x * rule.powers)", "error"),
    "a fixed sum": (roundings, "_sum_error", "float(count)", "1.0"),
    "a floating sum": (
        roundings,
        "_sum_error",
        "partial.width * growth",
        "partial.width * unit / 2",
    ),
    "a sum's overflow": (roundings, "_sum_error", "error if rounding.wrap", "error if True"),
    "weights": (
        steps.Steps,
        "_product",
        "x.exact, weights.error.bounds",
        "x.exact, ZERO * weights.rounded",
    ),
    "a bias": (steps.Steps, "_product", "errors, bias_error", "errors, ZERO"),
    "two that vary": (steps.Steps, "_product", "error += ", "_ = "),
    "slopes": (
        steps.Steps,
        "_elementwise",
        "x.between for x in operands], [",
        "x.exact.bounds for x in operands], [",
    ),
    "a changed branch": (steps.Steps, "_selection", "condition.error.bounds.is_zero", "True"),
    "a maximum": (steps.Steps, "_largest", "| (x.simulated.high >= simulated.low)", ""),
    "a decision": (steps, "_decision", "!= 0", "> 0.1"),
    "a ReLU's chord": (steps, "_rectified", "+ gap", "+ gap * 0.8"),
    "a slope's chord": (forms.Form, "times", "gap = turn *", "gap = 0.5 * turn *"),
    "a curve's slope": (curves.CurveBounds, "of", "between.slope", "within.slope"),
    "a curve's own": (
        curves.CurveBounds,
        "of",
        "own = simulated.error",
        "own = simulated.error * 0.5",
    ),
    "a curve's jump": (curves.CurveBounds, "of", "0.0, crossed", "0.0, 0.0"),
    "a softmax": (softmax.SoftmaxBounds, "of", "(dz - others)", "dz"),
    "a softmax's own": (
        softmax.SoftmaxBounds,
        "of",
        "own = self._own_error(table)",
        "own = intervals.ZERO",
    ),
    "a sum that wraps": (softmax, "rounded", "error.where(fits, math.nan)", "error"),
    "a quotient": (intervals, "is_whole", '("div", "pow")', "()"),
    "an index in doubt": (intervals, "_taken", "indices.low == indices.high", "True"),
    "other indices": (steps.Steps, "_linear", "x.error.bounds.is_zero.all()", "True"),
    "an infinite factor": (curves.CurveBounds, "_on", "if not node.primitive.exact", "if False"),
    "an overflow in a curve": (curves.CurveBounds, "_on", "overflowing |=", "_ ="),
    "an overflow in a softmax": (
        softmax.SoftmaxBounds,
        "may_overflow",
        "| in_powers",
        "& in_powers",
    ),
    "a constant": (enclosure, "_constants", "point(deviation(s, x))", "point(deviation(s, x) / 2)"),
}


def planted(name):
    """A context in which the rule has the mistake."""
    owner, rule, right, wrong = PLANTS[name]
    function = getattr(owner, rule)
    source = textwrap.dedent(inspect.getsource(function))
    assert right in source, name
    compiled = {}
    code = "from __future__ import annotations\n" + source.replace(right, wrong)
    exec(code, vars(sys.modules[function.__module__]), compiled)
    return mock.patch.object(owner, rule, compiled[rule])
