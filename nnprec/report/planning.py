"""The report of `plan`."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from nnprec.errors import counted, listed
from nnprec.harm import is_usable
from nnprec.numerics.formats import EXACT, parse_format
from nnprec.precision.globs import GlobWriter
from nnprec.precision.keys import Precision
from nnprec.questions.plan.results import TF32_OFF, Margin, Plan, WideLayer
from nnprec.report.analysis import Analysis
from nnprec.report.answer import answer
from nnprec.report.document import (
    Answer,
    Cell,
    Column,
    Document,
    Heading,
    Notice,
    Paragraph,
    TableBlock,
    grouped,
)
from nnprec.report.findings import fold, notice
from nnprec.report.gguf_plan import gguf_document, gguf_records
from nnprec.report.output_errors import errors_in_range, rounded_up
from nnprec.report.phrases import factor, figure, memory_of, percent, sentence, size, vector_figures
from nnprec.report.presentable import JunitCase, JunitSuite, Record, json_fields
from nnprec.results import NOT_IN_JSON, Run, Violation

_ROWS = 12
_NOTICES = 3

_FORMAT_ROWS = 24


@dataclass(frozen=True, kw_only=True, repr=False)
class Planning(Analysis):
    """The cheapest mix of dtypes that meets the budget. With no plan, the run is the best mix."""

    plan: Plan | None
    budget: list[str]
    violations: list[Violation]
    # The rules that `out` writes, for use as `precision=`. The run lists them too, resolved.
    precision: Precision = field(metadata=NOT_IN_JSON)
    fixed_point: bool = False  # formats were chosen, rather than dtypes
    max_bits: float | None = None  # the plan is then the most accurate within them
    max_bytes: int | None = None  # of a GGUF file, whichever limit was given

    def document(self, everything: bool = False) -> Document:
        if self.plan and self.plan.gguf:
            return gguf_document(self.plan, self.plan.gguf, self.samples, everything)
        if not self.runs:  # the counts alone ruled out every mix
            return [self._refusal(), Paragraph(sentence(self.violations[0].message))]
        (run,) = self.runs
        grave = [each for each in fold([run], everything) if each.severity != "info"]
        notices = [notice(self, each) for each in grave[: None if everything else _NOTICES]]
        if self.plan is None:
            document = [self._refusal(), *self._shortfall(run, notices)]
        elif self.fixed_point:
            document = [*self._formats(run, self.plan, everything), *notices]
        else:
            document = [*self._dtypes(run, self.plan, everything), *notices]
        return document + errors_in_range(self, everything) + self.closing(everything)

    def suites(self) -> Sequence[JunitSuite]:
        """The dtype is this command's result, so it cannot be the suite's name."""
        if not self.runs:
            cases = [JunitCase(x.layer, [x.message]) for x in self.violations]
            return [JunitSuite("plan", cases or [JunitCase(self.name)])]
        return [replace(suite, name="plan") for suite in super().suites()]

    def records(self) -> Sequence[Record]:
        if self.plan and self.plan.gguf:
            return gguf_records(self.plan, self.plan.gguf)
        return super().records() or [*map(json_fields, self.violations)]

    def failures(self, run: Run) -> Mapping[str, Sequence[str]]:
        layers = grouped(self.violations, lambda violation: violation.layer)
        return {name: [x.message for x in violations] for name, violations in layers.items()}

    def _refusal(self) -> Answer:
        what = "fixed-point plan" if self.fixed_point else "mix of these dtypes"
        what = "mix of llama.cpp's types" if self.max_bytes is not None else what
        return Answer(f"No {what} meets {listed(self.budget)}.", "bad")

    def _shortfall(self, run: Run, notices: Sequence[Notice]) -> Document:
        missed = [Paragraph(sentence(miss.statement or miss.message)) for miss in self.violations]
        kept = f"keeps {figure(run.output.digits)} digits"
        if any(miss.rule == "max_bits" for miss in self.violations):
            return [missed[0], Paragraph(f"That mix {kept}.")]
        if run.planned:
            best = f"The best mix tried {kept}."
        else:
            best = f"The best that was reached: {answer(self, run).text}"
        return [Paragraph(best), *missed, *notices]

    def _formats(self, run: Run, plan: Plan, everything: bool) -> Document:
        narrow = plan.margin and plan.margin.bound > plan.margin.limit
        return [
            Answer(_fixed_verdict(run, plan), "warning" if narrow else "good"),
            Paragraph(self._confirmation(plan)),
            Heading("Formats"),
            _format_table(run, plan, everything),
            *_firmware_notes(plan),
        ]

    def _dtypes(self, run: Run, plan: Plan, everything: bool) -> Document:
        if self.max_bits is None:
            found = Answer(_verdict(run, plan), "good")
        else:  # the best that fits may still be of no use
            usable = all(map(is_usable, run.outputs))
            found = Answer(_bits_verdict(run, plan), "good" if usable else "plain")
        document: Document = [found]
        if plan.without_tf32:
            layers = listed(plan.without_tf32, 3)
            document.append(Paragraph(f"It needs true float32 in {layers}: set {TF32_OFF}."))
        document.append(Paragraph(self._confirmation(plan)))
        if plan.wide:
            abridged = not everything and len(plan.wide) > _ROWS
            document += [Heading("Kept wide"), _table(run, plan, abridged)]
        return document

    def _confirmation(self, plan: Plan) -> str:
        count = plan.unseen_samples
        unseen = f", {count:,} of them not used for planning" if count else ""
        figures = vector_figures(self.runs[0])
        shown = f": {figures}" if figures else ""
        return (
            f"It meets {listed(self.budget)}, as confirmed on {counted(self.samples, 'sample')}"
            f"{unseen}{shown}. "
            f"{_margin_sentence(plan.margin)}"
            f"The search took {counted(plan.simulations, 'simulation')}."
        )


def _verdict(run: Run, plan: Plan) -> str:
    kept = f"{figure(run.output.digits)} digits in {size(run.bytes)}"
    if _is_uniform(plan):
        return f"{run.dtype} in every layer is the cheapest plan found: it keeps {kept}."
    start = f"A plan with {_mix(plan)} keeps {kept}"
    if plan.uniform is None:
        return f"{start}. No single dtype passed."
    saving = 1 - run.bytes / plan.uniform.bytes  # headroom may cost a little
    than = f"{percent(abs(saving))} {'less' if saving > 0 else 'more'} than"
    single = f"{plan.uniform.dtype} ({size(plan.uniform.bytes)})"
    than = than if saving else "as much as"
    return f"{start}: {than} {single}, the cheapest single dtype that passes."


def _bits_verdict(run: Run, plan: Plan) -> str:
    bits = f"{plan.bits_per_weight:.2f} bits a weight ({size(run.weight_bytes)})"
    kept = f"{figure(run.output.digits)} digits with {bits}"
    if _is_uniform(plan):
        return f"{run.dtype} in every layer is the most accurate plan found: it keeps {kept}."
    start = f"A plan with {_mix(plan)} keeps {kept}."
    if (single := plan.uniform) is None:  # none fits, or a large model's was not run
        return start
    return (
        f"{start} The best single dtype that fits, {single.dtype}, keeps {figure(single.digits)}."
    )


def _is_uniform(plan: Plan) -> bool:
    return len({*map(str, plan.layers.values())}) == 1


def _mix(plan: Plan) -> str:
    """By weights, since most layers of a large model have none. Other dtypes go by layers."""
    layers, weights = Counter(map(str, plan.layers.values())), Counter[str]()
    for name, count in plan.parameters.items():
        weights[str(plan.layers[name])] += count
    parts = [
        f"{percent(count / weights.total())}{'' if rank else ' of the weights'} in {dtype}"
        for rank, (dtype, count) in enumerate((+weights).most_common())
    ]
    noun = "weightless layer" if parts else "layer"
    others = (f"{counted(n, noun)} in {x}" for x, n in layers.most_common() if not weights[x])
    return listed([*parts, *others])


def _table(run: Run, plan: Plan, abridged: bool) -> TableBlock:
    groups = _alike(run, plan) if abridged else [(layer.layer, [layer]) for layer in plan.wide]
    count = _ROWS if abridged else len(groups)
    own = _by_module(run, plan)
    rows = [_row(glob if x[1:] else own[x[0].layer], x) for glob, x in groups[:count]]
    names, dtypes, extras, reasons = map(list, zip(*rows, strict=True))
    if rest := [layer for _, layers in groups[count:] for layer in layers]:
        names.append(Cell(counted(len(rest), "other layer"), "quiet"))
        extras.append(_extra(rest))
    columns = [Column("layer", names, "name"), Column("dtype", dtypes, "text")]
    return TableBlock(
        [*columns, Column("extra", extras, optional=True), Column("why", reasons, "text")]
    )


def _by_module(run: Run, plan: Plan) -> dict[str, str]:
    """Each wide layer's name. A module's only one, such as `fc/view_1`, takes the module's."""
    modules = {x.name: x.module for x in run.layers if x.name.startswith(f"{x.module}/")}
    modules = {x.layer: modules.get(x.layer) or x.layer for x in plan.wide}
    counts = Counter(modules.values())
    return {name: module if counts[module] == 1 else name for name, module in modules.items()}


def _alike(run: Run, plan: Plan) -> list[tuple[str, list[WideLayer]]]:
    """Like layers by glob: `block1.fc` and `block2.fc`, if their dtype and reason are alike."""
    kinds = grouped(plan.wide, lambda x: (re.sub(r"\d+", "", x.layer), x.dtype, x.out_of_range))
    groups = []
    writer = GlobWriter(dict.fromkeys(plan.layers, "") | {x.name: x.module for x in run.layers})
    for left in kinds.values():
        for glob in writer.cover(x.layer for x in left):
            groups.append((glob, [x for x in left if x.layer in writer.matched(glob)]))
            left = [x for x in left if x.layer not in writer.matched(glob)]
    return groups


def _row(name: str, layers: Sequence[WideLayer]) -> list[Cell]:
    first, *others = layers
    why = f"e.g. {first.reason}" if any(x.reason != first.reason for x in others) else first.reason
    dtype = f"{len(layers)} x {first.dtype}" if others else first.dtype
    return [Cell(name), Cell(dtype), _extra(layers), Cell(why)]


def _extra(layers: Sequence[WideLayer]) -> Cell:
    return Cell(size(sum(layer.extra_bytes for layer in layers)))


def _fixed_verdict(run: Run, plan: Plan) -> str:
    count, uniform = sum(plan.parameters.values()), plan.uniform
    kept = f"keeps {figure(run.output.digits)} digits"
    if plan.margin:
        kept = f"is off by up to {factor(plan.margin.measured)}"
    elif run.worst_case and run.worst_case.proved_error is not None:
        # `max_abs_error` limits the one that was found, and the bound may lie past it.
        bound, found = rounded_up(run.worst_case.proved_error), factor(run.worst_case.error)
        kept = f"is proved to be off by at most {bound} (the worst found is {found})"
    elif run.worst_case:
        kept = f"is off by up to {factor(run.worst_case.error)}"
    start = f"A fixed-point plan {kept}"
    if plan.firmware:
        return f"{start}. Its C needs {memory_of(plan.firmware)}."
    flash, ram = size(run.weight_bytes), size(run.bytes - run.weight_bytes)
    taken = f"{size(run.bytes)} ({flash} of flash and {ram} of peak RAM)"
    if count:
        weights = f"{counted(count, 'weight')} of {8 * run.weight_bytes / count:.1f} bits"
        start = f"A fixed-point plan with {weights} on average {kept}"
    if uniform is None:
        return f"{start}, in {taken}. No single format passed."
    if (uniform.dtype, uniform.bytes) == (run.dtype, run.bytes):
        return f"{start}, in {taken}. No mix did better than {run.dtype} in every layer."
    best = f"{uniform.dtype}, the best single format"
    own, other = (x.weight_bytes if count else x.bytes for x in (run, uniform))
    if own >= other:
        return f"{start}. It takes {taken}, against {size(uniform.bytes)} in {best}."
    bits = "weight bits" if count else "bits"
    saved = f"{8 * (other - own):,} {bits} ({percent(1 - own / other)})"
    return f"{start}. It takes {taken}, and saves {saved} against {best}."


def _firmware_notes(plan: Plan) -> Document:
    """What the C does that the table of formats does not show."""
    if not plan.firmware:
        return []
    rules = {name: keys for name, keys in plan.layers.items() if isinstance(keys, dict)}
    notes = []
    if folded := [name for name, keys in rules.items() if keys.get("constants") == EXACT.name]:
        notes.append(f"Each input has a scale and an offset of its own, from {listed(folded, 3)}.")
    if any("shifts" in keys for keys in rules.values()):
        notes.append("Each input has a binary point of its own.")
    tabled = (name for name, keys in rules.items() if "table_step" in keys)
    for step, names in grouped(tabled, lambda name: rules[name]["table_step"]).items():
        notes.append(f"A table with a step of {step} is interpolated in {listed(names, 3)}.")
    notes.append(f"No product or sum needs over {plan.firmware.widest_bits} bits.")
    if plan.firmware.files:
        notes.append(f"Wrote {listed(plan.firmware.files)}.")
    return [Paragraph(" ".join(notes))]


def _margin_sentence(margin: Margin | None) -> str:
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


def _format_table(run: Run, plan: Plan, everything: bool) -> TableBlock:
    """A large model shows the layers with the most weights."""
    largest = sorted(plan.layers, key=lambda name: -plan.parameters[name])
    shown = set(largest[: None if everything else _FORMAT_ROWS])
    peaks = {x.name: x.magnitudes.high for x in run.layers if x.magnitudes}
    proved = {x.name: max(map(abs, x.proved_range)) for x in run.layers if x.proved_range}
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
                    rounded_up(proved[name]) if name in proved else "",
                    f"{width.bits} bits" if width else "",
                ]
            )
    names, counts, weights, results, highs, bounds, sums = (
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
    ]
    if proved:  # which the integer bits must hold
        columns.append(Column("proved", bounds, optional=True))
    return TableBlock([*columns, Column("accumulator", sums)])


def _with_bits(name: str | None) -> str:
    """A layer that the user kept may be in any format or recipe."""
    is_q = name and name.startswith(("q", "uq")) and "." in name
    return f"{name} ({parse_format(name).bits})" if name and is_q else name or ""
