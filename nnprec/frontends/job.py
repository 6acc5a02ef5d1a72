"""Everything that a command needs: the user's files, with their options applied."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from nnprec.config.budget import VECTOR_KEYS, BudgetConfig, Limits
from nnprec.config.document import from_option
from nnprec.config.file import EVERY_OUTPUT, Config, is_yaml, own_config
from nnprec.config.input import Data
from nnprec.config.overrides import Settings, input_with, precision_with, train_with, with_settings
from nnprec.config.precision import PrecisionConfig
from nnprec.config.section import Section
from nnprec.config.vary import Edit
from nnprec.data.arrays import is_table
from nnprec.engine.model import Model, OutputKind, holds_probabilities
from nnprec.errors import UserError, nearest, quoted
from nnprec.frontends.cache import with_cache
from nnprec.frontends.loading import load_model, load_original, named_files, within_domain
from nnprec.frontends.recipes import check_recipes, is_plan
from nnprec.frontends.shared.needs import ANY_DTYPE, Modes, Needs
from nnprec.graph.nodes import Graph
from nnprec.precision.globs import matches
from nnprec.precision.keys import DECLARED, Precision


@dataclass(frozen=True)
class Job:
    model: Model
    config: Config  # with the options applied
    files: tuple[Path, ...]  # all that were read, so that nothing overwrites them
    place: str = "model"  # the model's file, for messages
    served: Sequence[Precision] = ()  # for which a PyTorch model was traced
    planned: bool = False  # its precision is one that `plan` wrote

    @property
    def budget(self) -> BudgetConfig | None:
        return self.config.budget

    @property
    def onnx(self) -> Path | None:
        return self.config.onnx

    def precisions(self, default: Sequence[str]) -> list[Precision]:
        """One for each dtype that the user chose, or else for each default one."""
        return (self.config.precision or PrecisionConfig.empty()).precisions(default)


def load_job(
    source: Path | str | Mapping[str, Any],
    *,
    dtypes: Sequence[object] = (),
    settings: Settings = (),
    precision: Path | Mapping[str, Any] | Precision | None = None,
    original: Path | Mapping[str, Any] | None = None,
    budget: Settings = (),
    output_kind: Settings = (),
    data: Data | str | None = None,
    text: Path | Sequence[str] | None = None,
    tokens: int | None = None,
    calibration: Data | str | None = None,
    weights: Data | str | None = None,
    samples: int | None = None,
    seed: int | None = None,
    exclude_columns: Sequence[str] = (),
    targets: object = None,
    train: Settings = (),
    edits: Sequence[Edit] = (),
    like: Job | None = None,
    needs: Needs = ANY_DTYPE,
) -> Job:
    """`source` is a YAML or .onnx file, or a mapping. The options win over it and its `edits`.

    `like` is a job that differs only in its precision, whose model need not be loaded again.
    The new job's model serves both precisions.
    """
    source = Path(source) if isinstance(source, str) else source
    path = source if isinstance(source, Path) else None
    own = own_config(source, edits)
    if own.imported and weights is not None:
        raise UserError(f"{own.imported} has its own weights", place="--weights")
    block = precision_with(own, precision, settings, dtypes, edits)
    original = original or own.original
    if original and needs.step:
        raise UserError("a training step takes one model, and no original", place="--original")
    if original and own.imported and not (block.dtype or block.storage):  # run the file as it is
        block = block.with_options(dtype=[DECLARED])
    input = input_with(
        own.input,
        data,
        text,
        tokens=tokens,
        calibration=calibration,
        samples=samples,
        exclude_columns=exclude_columns or None,
    )
    reads_table = is_table(input.data) or is_table(input.calibration)
    if data is not None and not (reads_table or exclude_columns):  # the key was for the file's own
        input = input.model_copy(update={"exclude_columns": ()})
    input.refuse_mixed_sources()
    if own.module is None:
        input.refuse_text()
    training = train_with(own.train, train, targets)
    for each in filter(None, (own.train, training)):  # a column of targets is never an input
        input = each.targets.withheld_from(input)
    own = own.model_copy(update={"original": original})
    limits = with_settings(own.budget or BudgetConfig.empty(), Limits, "--budget", budget)
    config = own.with_options(weights=weights, seed=seed).model_copy(
        update={"input": input, "precision": block, "budget": limits, "train": training}
    )

    precisions = block.precisions(needs.dtypes)
    if needs.adds and len(precisions) == 1 and not (dtypes or original):
        precisions += precisions[0].in_dtypes(needs.dtypes)
    served = [*(like.served if like else ()), *precisions] if config.module is not None else []
    modes = Modes.of(served)
    if like and modes == Modes.of(like.served):
        model, read = like.model, list(like.files)
    else:
        model, read = load_model(config, path, modes, needs)
        model = within_domain(model)
        if original:
            model, its_files = load_original(model, original)
            read += its_files
    block = _with_own_operands(block, model, str(path or "model"))
    config = config.model_copy(update={"precision": block})
    if not model.step:  # a file's kinds are those of the network's own outputs
        model = replace(model, output_kinds=_output_kinds(config, output_kind, model))
    _check_globs(block.layers or {}, model, by_line=model.step is not None)
    model = with_cache(model, block)
    planned = is_plan(path if precision is None and is_yaml(source) else precision)
    check_recipes(block, model.graph, planned=planned)
    _check_globs(limits.layers, model)
    # What an option replaces is still the user's file, and still protected.
    files = [path, precision, *named_files(own), *named_files(config), *read]
    paths = tuple(dict.fromkeys(file for file in files if isinstance(file, Path)))
    return Job(model, config, paths, str(path or "model"), served, planned)


def _check_globs(rules: Mapping[str, Section], model: Model, by_line: bool = False) -> None:
    """Refuses a glob, in `precision:` or `budget:`, that matches none of the model's layers."""
    names = model.graph.modules
    for glob, rule in rules.items():
        if glob not in names and not any(
            matches(x.name, glob, x.module, x.short_line if by_line else "")
            for x in model.graph.layers
        ):
            # `--set layers.GLOB.KEY=VALUE` with a mistyped key looks like a longer glob.
            stem = glob.rpartition(".")[0]
            keys = [f"{stem}.{key}" for key in type(rule).model_fields if stem]
            hint = (
                nearest(glob, [*names, *names.values(), *keys])
                or f"the first layers are {', '.join([*names][:6])}"
            )
            if any(name.startswith(f"{glob}.") for name in names):
                hint = f"did you mean '{glob}.*'?"
            raise rule.mistake(None, f"no layer matches '{glob}'", hint)


def _output_kinds(config: Config, option: Settings, model: Model) -> dict[str, OutputKind]:
    """What each output holds. An item of the option is KIND, NAME=KIND or a mapping."""
    graph = model.graph
    items = option if isinstance(option, list | tuple) else [option]
    names = [name for name, index in graph.outputs.items() if not graph.nodes[index].integer]
    kinds = dict(model.output_kinds)  # what its front end knows
    for source in (config, *map(_as_config, items)):  # later ones win
        given = dict(source.output_kind or {})
        if every := given.pop(EVERY_OUTPUT, None):
            kinds = dict.fromkeys(names, every)
        if stray := next((name for name in given if name not in names), None):
            cause = f"no floating-point output is named '{stray}'"
            hint = nearest(stray, names) or f"they are {quoted(names)}"
            raise source.mistake("output_kind", cause, hint)
        kinds |= given
    if len(names) == 1 and not kinds and config.budget:  # a limit such as `max_kl` says what it is
        scopes = (config.budget, *config.budget.layers.values())
        if key := next((key for limits in scopes for key in limits.vector_keys), None):
            kinds[names[0]] = VECTOR_KEYS[key]
    if config.budget:
        _refuse_probabilities(config.budget, kinds, graph)
    return kinds


def _refuse_probabilities(
    budget: BudgetConfig, kinds: Mapping[str, OutputKind], graph: Graph
) -> None:
    """A second softmax would flatten them, and any divergence would look tiny."""
    for limits in (budget, *budget.layers.values()):
        for key in (key for key in limits.vector_keys if VECTOR_KEYS[key] == "logits"):
            for name in (name for name, kind in kinds.items() if kind == "logits"):
                if holds_probabilities(graph, name):
                    cause = f"`{key}` needs logits, and '{name}' holds probabilities"
                    hint = "leave out the last softmax or sigmoid, or use max_abs_error"
                    raise limits.mistake(key, cause, hint)


def _as_config(item: object) -> Config:
    if isinstance(item, str):
        name, _, kind = item.rpartition("=")
        item = {name.strip() or EVERY_OUTPUT: kind}
    return Config.model_validate(from_option("--output-kind", "output_kind", item))


def _with_own_operands(block: PrecisionConfig, model: Model, place: str) -> PrecisionConfig:
    """A checkpoint quantises its activations in every dtype, unless the user says otherwise."""
    if not (own := model.checkpoint.activations) or block.operands:
        return block
    if not own.operands:
        cause = f"this model also quantises its activations, to {own.words}"
        hint = (
            "nnprec cannot follow that; choose a format for them, as in --set operands=int8-dynamic"
        )
        raise UserError(cause, place=place, hint=hint)
    return block.with_options(operands=own.operands)
