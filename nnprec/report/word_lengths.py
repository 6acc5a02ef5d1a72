"""The words and the table of a fixed-point plan."""

from nnprec.numerics.formats import parse_format
from nnprec.questions.plan.results import Margin, Plan
from nnprec.report.document import Cell, Column, TableBlock
from nnprec.report.phrases import counted, factor, figure, percent, size
from nnprec.results import Run

_ROWS = 24


def fixed_verdict(run: Run, plan: Plan) -> str:
    count, uniform = sum(plan.parameters.values()), plan.uniform
    kept = f"keeps {figure(run.output.digits)} digits"
    if plan.margin:
        kept = f"is off by up to {factor(plan.margin.measured)}"
    weights = f" with {counted(count, 'weight')} of {8 * run.weight_bytes / (count or 1):.1f} bits"
    start = f"A fixed-point plan{f'{weights} on average' * bool(count)} {kept}"
    if uniform is None:
        return f"{start}, in {size(run.bytes)}. No single format passed."
    if (uniform.dtype, uniform.bytes) == (run.dtype, run.bytes):
        return f"{start}, in {size(run.bytes)}. No mix did better than {run.dtype} in every layer."
    best = f"{uniform.dtype}, the best single format"
    own, other = (x.weight_bytes if count else x.bytes for x in (run, uniform))
    if own >= other:
        return f"{start}. It takes {size(run.bytes)}, against {size(uniform.bytes)} in {best}."
    saved = f"{8 * (other - own):,} {'weight ' * bool(count)}bits ({percent(1 - own / other)})"
    return f"{start}. It takes {size(run.bytes)}, and saves {saved} against {best}."


def margin_sentence(margin: Margin | None) -> str:
    if margin is None:
        return ""
    if margin.bound > margin.limit:
        return (
            f"No plan leaves a margin: in {margin.samples:,} fresh samples like these, the error "
            f"may reach {factor(margin.bound)}. "
        )
    return (
        f"In {margin.samples:,} fresh samples like these, the error should stay under "
        f"{factor(margin.bound)}, with {percent(margin.confidence)} confidence. "
    )


def format_table(run: Run, plan: Plan, everything: bool) -> TableBlock:
    """A large model shows the layers with the most weights."""
    largest = sorted(plan.layers, key=lambda name: -plan.parameters[name])
    shown = set(largest[: None if everything else _ROWS])
    peaks = {x.name: x.magnitudes.high for x in run.layers if x.magnitudes}
    rows = []
    for name, keys in plan.layers.items():
        if name in shown and isinstance(keys, dict):
            width = plan.accumulators.get(name)
            rows.append(
                [
                    name,
                    f"{plan.parameters[name]:,}" if plan.parameters[name] else "",
                    _with_bits(keys.get("weights")),
                    _with_bits(keys.get("storage") or keys["dtype"]),
                    factor(peaks[name]) if name in peaks else "",
                    f"{width.bits} bits" if width else "",
                ]
            )
    names, counts, weights, results, highs, sums = (
        [*map(Cell, x)] for x in zip(*rows, strict=True)
    )
    if rest := len(largest) - len(shown):
        names.append(Cell(counted(rest, "other layer"), "quiet"))
    columns = [
        Column("layer", names, "name"),
        Column("count", counts, optional=True),
        Column("weights", weights, "text"),
        Column("result and bias", results, "text"),
        Column("largest", highs, optional=True),
        Column("accumulator", sums),
    ]
    return TableBlock(columns)


def _with_bits(name: str | None) -> str:
    """A layer that the user kept may be in any format or recipe."""
    is_q = name and name.startswith(("q", "uq")) and "." in name
    return f"{name} ({parse_format(name).bits})" if name and is_q else name or ""
