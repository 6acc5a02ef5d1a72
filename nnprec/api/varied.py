"""`nnprec.compare` with `vary`: the file is edited for each value, and then analysed as usual."""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import islice, product
from pathlib import Path
from typing import Any

from nnprec.api.options import ModelSource, Options, model_source, settings
from nnprec.api.task import IMPORTED_DTYPES, Task, default_dtypes, missed
from nnprec.config.budget import BudgetConfig, Limits
from nnprec.config.document import place_of
from nnprec.config.file import own_config
from nnprec.config.overrides import Settings, train_with, with_settings
from nnprec.config.precision import LayerPrecision, PrecisionConfig
from nnprec.config.section import Section
from nnprec.config.vary import MAX_RUNS, Edit, KeyPath, VariedKey, flow, too_many_runs
from nnprec.errors import OptionPlace, UserError
from nnprec.frontends.job import Job
from nnprec.frontends.key_paths import key_path, names_a_layer
from nnprec.frontends.shared.needs import Needs
from nnprec.precision.keys import Precision
from nnprec.report.by_value import assigned
from nnprec.report.document import grouped
from nnprec.report.varied import ValueResult, VariedComparison
from nnprec.verdict.budget import Budget

# Options, and the keys of the file that they set.
_KEYS = (
    ("dtype", "precision.dtype"),
    ("device", "precision.device"),
    ("data", "input.data"),
    ("data", "input.distribution"),
    ("data", "input.text"),
    ("text", "input.text"),
    ("text", "input.data"),
    ("tokens", "input.tokens"),
    ("calibration", "input.calibration"),
    ("exclude_columns", "input.exclude_columns"),
    ("samples", "input.samples"),
    ("weights", "weights"),
    ("output_kind", "output_kind"),
    ("seed", "seed"),
    ("original", "original"),
)


@dataclass(frozen=True)
class _Choice:
    """One value for each key."""

    varied: dict[str, Any]
    edits: Sequence[Edit]

    @property
    def places(self) -> set[str]:
        """Of the keys and the values, as a mistake in one of them gives it."""
        return {x for edit in self.edits for x in (edit.place, place_of(edit.value)) if x}

    @property
    def model_edits(self) -> tuple[str, ...]:
        return tuple(edit.place for edit in self.edits if not edit.is_of_precision)


@dataclass(frozen=True)
class _Pass:
    """The choices that share a model, and so one pass of the reference."""

    task: Task
    gate: Budget
    choices: Sequence[_Choice]
    precisions: Sequence[Sequence[Precision]]  # of each choice

    @property
    def every_precision(self) -> list[Precision]:
        return [precision for each in self.precisions for precision in each]

    def outcomes(self) -> Iterator[ValueResult]:
        report, gate = self.task.analyze(self.every_precision), self.gate
        remaining = iter(report.runs)
        for choice, precisions in zip(self.choices, self.precisions, strict=True):
            own = replace(report, runs=list(islice(remaining, len(precisions))))
            yield ValueResult(choice.varied, own, gate.limits(), missed(gate, own))


@dataclass(frozen=True)
class VariedRequest:
    model: ModelSource
    options: Options
    budget: Settings | None
    min_digits: float | None

    def compare(self, keys: Sequence[VariedKey]) -> VariedComparison:
        choices = self._choices(keys)
        groups = list(grouped(choices, lambda choice: choice.model_edits).values())
        # Every value is checked before any is run. Models are loaded again, so as to hold only one.
        runs, budgeted = 0, set()
        for group in reversed(groups):
            loaded = self._load(group)
            runs += len(loaded.every_precision)
            budgeted.add(bool(loaded.gate))
            if runs > MAX_RUNS:
                raise too_many_runs()
        if len(budgeted) > 1:
            raise UserError("some values have a budget, and others have none", place="--vary")
        outcomes = list(loaded.outcomes())
        for group in groups[1:]:
            loaded = self._load(group)
            outcomes += loaded.outcomes()
        order = [choice.varied for choice in choices]
        outcomes.sort(key=lambda outcome: order.index(outcome.varied))
        return loaded.task.finish(VariedComparison.of(outcomes))

    def _choices(self, keys: Sequence[VariedKey]) -> list[_Choice]:
        if math.prod(len(each.values) for each in keys) > MAX_RUNS:
            raise too_many_runs()
        source = model_source(self.model)
        for file in (source, self.options.get("precision")):
            if isinstance(file, str | Path) and Path(file).is_fifo():
                cause = "--vary reads this file for each value, so it cannot be a pipe"
                raise UserError(cause, place=str(file))
        # A file may be incomplete without the varied key, so it is read alone only for its names.
        config = own_config(source) if any(names_a_layer(each.key) for each in keys) else None
        paths = []
        for each in keys:
            try:
                paths.append((each.key, key_path(config, each.key)))
            except UserError as error:
                error.place = f"--vary {each.key}"
                raise
        _refuse_clashes(paths, _set_by_options(self.options, self.budget, self.min_digits))
        return [
            _Choice(
                {key: value.typed for (key, _), value in zip(paths, values, strict=True)},
                [
                    Edit(path, value.written, OptionPlace(f"--vary {key}={flow(value.typed)}"))
                    for (key, path), value in zip(paths, values, strict=True)
                ],
            )
            for values in product(*(each.values for each in keys))
        ]

    def _load(self, choices: Sequence[_Choice]) -> _Pass:
        job, precisions = None, []
        for choice in choices:
            with self._blaming(choice):
                task = self._task(choice.edits, job)
                job, gate = task.job, task.budget(self.min_digits)
                precisions.append(job.precisions(default_dtypes(job)))
                _refuse_idle_rules(task, choice, precisions[-1][0])
                with task.setup() as setup:  # refuses what no reference can judge, or memory hold
                    setup.reference(job.model, precisions[-1])
        return _Pass(task, gate, choices, precisions)

    def _task(self, edits: Sequence[Edit] = (), like: Job | None = None) -> Task:
        needs = Needs(IMPORTED_DTYPES, verdict=self.min_digits is not None or bool(self.budget))
        return Task.load(
            self.model, self.options, budget=self.budget, edits=edits, like=like, needs=needs
        )

    @contextmanager
    def _blaming(self, choice: _Choice) -> Iterator[None]:
        """Names the values in a mistake, unless it is there without them too."""
        try:
            yield
        except UserError as error:
            if error.place in choice.places or str(error) == self._own_mistake():
                raise
            cause = f"{error.place}: {error.cause}" if error.place else error.cause
            place = f"--vary {assigned(choice.varied)}"
            raise UserError(cause, place=place, hint=error.hint) from None

    def _own_mistake(self) -> str | None:
        try:
            self._task().budget(self.min_digits)
        except UserError as error:
            return str(error)
        return None


def _refuse_idle_rules(task: Task, choice: _Choice, precision: Precision) -> None:
    """A varied rule that later ones hide would pass a budget without ever having been applied."""
    for edit in choice.edits:
        match [part.name for part in edit.path]:
            case ["precision", "layers", glob, *_]:
                layers = task.job.model.graph.layers
                if all(precision.rule_for(x.name, x.module, x.short_line) != glob for x in layers):
                    cause = f"a later rule, from the file or --set, wins in every layer of '{glob}'"
                    raise UserError(cause, place=edit.place)


Names = tuple[str | int, ...]


def _set_by_options(
    options: Options, budget: Settings | None, min_digits: float | None
) -> list[tuple[str, Names]]:
    """Each key that an option sets, after that option's name."""
    given = {name for name, x in options.items() if x is not None}
    given -= {name for name, x in options.items() if isinstance(x, list | tuple) and not x}
    taken = [
        *((f"--{x.replace('_', '-')}", (*key.split("."),)) for x, key in _KEYS if x in given),
        *_settings("--set", "precision", PrecisionConfig, LayerPrecision, options.get("set")),
        *_settings("--budget", "budget", BudgetConfig, Limits, budget),
    ]
    if train := train_with(None, settings(options.get("train"))):
        taken += [("--train", ("train", key)) for key in train.model_fields_set]
    if min_digits is not None:
        taken.append(("--min-digits", ("budget", "min_digits")))
    return taken


def _refuse_clashes(varied: list[tuple[str, KeyPath]], taken: list[tuple[str, Names]]) -> None:
    """An option wins over the file, so it would undo `--vary` on that key, or on one inside it."""
    for key, path in varied:
        names = tuple(part.name for part in path)
        for option, other in taken:
            if all(a == b for a, b in zip(names, other, strict=False)):
                what = "this key" if len(other) <= len(names) else f"`{other[-1]}` in this key"
                hint = "leave out one of the two"
                raise UserError(f"{option} also sets {what}", place=f"--vary {key}", hint=hint)
        taken = [*taken, (f"--vary {key}", names)]


def _settings(
    option: str, block: str, kind: type[Section], rule: type[Section], given: object
) -> Iterator[tuple[str, Names]]:
    section = with_settings(kind.empty(), rule, option, settings(given))
    rules: Mapping[str, Section] = vars(section)["layers"] or {}
    for key in section.model_fields_set - {"layers"}:
        yield option, (block, key)
    for glob, keys in rules.items():
        yield from ((option, (block, "layers", glob, key)) for key in keys.model_fields_set)
