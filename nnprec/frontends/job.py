"""Everything that a command needs: the user's files, with their options applied."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from importlib.util import find_spec
from pathlib import Path
from typing import Any, TypeVar

from nnprec.config import BudgetConfig, Config, Limits, PrecisionConfig, read_config
from nnprec.config.document import from_option, from_python
from nnprec.config.edits import Edit, edited
from nnprec.config.input import Data
from nnprec.config.precision import LayerPrecision
from nnprec.config.section import Section
from nnprec.config.settings import Settings, with_settings
from nnprec.config.train import TrainConfig
from nnprec.data.checkpoints import checkpoint_files
from nnprec.engine.model import Model
from nnprec.errors import UserError, nearest
from nnprec.frontends.output_kinds import output_kinds
from nnprec.frontends.recipes import check_recipes, is_plan
from nnprec.frontends.yaml.network import load_network
from nnprec.precision.globs import matches
from nnprec.precision.keys import Precision

S = TypeVar("S", bound=Section)


@dataclass(frozen=True)
class Job:
    model: Model
    config: Config  # with the options applied
    files: tuple[Path, ...]  # all that were read, so that nothing overwrites them
    place: str = "model"  # the model's file, for messages

    @property
    def budget(self) -> BudgetConfig | None:
        return self.config.budget

    @property
    def onnx(self) -> Path | None:
        return self.config.onnx

    def precisions(self, default: Sequence[str]) -> list[Precision]:
        """One for each dtype that the user chose, or else for each default one."""
        config = self.config.precision or PrecisionConfig.model_validate({})
        rules = {glob: rule.given() for glob, rule in (config.layers or {}).items()}
        if config.storage and not config.dtype:
            return [Precision(config.given(), rules)]
        dtypes = config.dtype or default
        return [Precision({"dtype": dtype, **config.given()}, rules) for dtype in dtypes]


def load_job(
    source: Path | str | Mapping[str, Any],
    *,
    dtypes: Sequence[object] = (),
    settings: Settings = (),
    precision: Path | Mapping[str, Any] | Precision | None = None,
    budget: Settings = (),
    output_kind: Settings = (),
    data: Data | str | None = None,
    calibration: Data | str | None = None,
    weights: Data | str | None = None,
    samples: int | None = None,
    seed: int | None = None,
    exclude_columns: Sequence[str] = (),
    targets: object = None,
    edits: Sequence[Edit] = (),
    like: Job | None = None,
) -> Job:
    """`source` is a YAML or .onnx file, or a mapping. The options win over it and its `edits`.

    `like` is a job that differs only in its precision, whose model need not be loaded again.
    """
    source = Path(source) if isinstance(source, str) else source
    path = source if isinstance(source, Path) else None
    own = own_config(source, edits)
    if own.onnx and weights is not None:
        raise UserError("an ONNX model has its own weights", place="--weights")
    config = _with_options(own, weights=weights, seed=seed).model_copy(
        update={
            "input": _with_options(
                own.input,
                data=data,
                calibration=calibration,
                samples=samples,
                exclude_columns=exclude_columns or None,
            ),
            "precision": _precision(own, precision, settings, dtypes, edits),
            "budget": with_settings(
                own.budget or BudgetConfig.model_validate({}), Limits, "--budget", budget
            ),
            "train": own.train if targets is None else _with_targets(own.train, targets),
        }
    )
    for train in filter(None, (own.train, config.train)):  # a column of targets is never an input
        config = config.model_copy(update={"input": train.targets.withheld_from(config.input)})
    model, read = (like.model, like.files) if like else _load_model(config, path)
    model = replace(model, output_kinds=output_kinds(config, output_kind, model))
    if config.precision:
        _check_globs(config.precision.layers or {}, model)
        planned = is_plan(path if precision is None and not _is_onnx(source) else precision)
        check_recipes(config.precision, model.graph, planned=planned)
    if config.budget:
        _check_globs(config.budget.layers, model)
    # What an option replaces is still the user's file, and still protected.
    files = [path, precision, *_named_files(own), *_named_files(config), *read]
    paths = tuple(dict.fromkeys(file for file in files if isinstance(file, Path)))
    return Job(model, config, paths, str(path or "model"))


def own_config(source: Path | Mapping[str, Any], edits: Sequence[Edit] = ()) -> Config:
    """Before any option."""
    if _is_onnx(source):
        return Config.model_validate(edited({"onnx": source}, edits))
    return read_config(source, edits)


def _is_onnx(source: object) -> bool:
    return isinstance(source, Path) and source.suffix.lower() == ".onnx"


def _named_files(config: Config) -> list[object]:
    targets = config.train and config.train.targets.file
    weights = checkpoint_files(config.weights) if isinstance(config.weights, Path) else []
    return [*weights, config.input.data, config.input.calibration, targets]


def _with_targets(train: TrainConfig | None, targets: object) -> TrainConfig:
    return (train or TrainConfig.model_validate({})).with_options(targets=targets)


def _with_options(section: S, **options: object) -> S:
    for key, value in options.items():
        if value is not None:
            option = from_option("--" + key.replace("_", "-"), key, value)
            section = section.overridden(section.model_validate(option))
    return section


def _precision(
    config: Config,
    source: Path | Mapping[str, Any] | Precision | None,
    settings: Settings,
    dtypes: Sequence[object],
    edits: Sequence[Edit],
) -> PrecisionConfig:
    edits = [
        edit for edit in edits if edit.is_of_precision
    ]  # they apply to whichever block is used
    block = config.precision or PrecisionConfig.model_validate({})
    if isinstance(source, Precision):
        source = {**source.keys, "layers": source.layers}
    if isinstance(source, Mapping):
        keys = from_python(source, "precision", keyed=True)
        document = edited({"precision": keys.get("precision", keys)}, edits)
        block = Config.model_validate(document).precision or PrecisionConfig.model_validate({})
    elif source is not None:
        if (in_file := read_config(source, edits).precision) is None:
            raise UserError("the file has no `precision:` block", place=str(source))
        block = in_file
    block = with_settings(block, LayerPrecision, "--set", settings)
    return _with_options(block, dtype=dtypes or None)


def _load_model(config: Config, path: Path | None) -> tuple[Model, list[Path]]:
    if config.onnx is None:
        return load_network(config, config.name or (path.stem if path else "")), []
    if find_spec("onnx") is None:
        hint = (
            'in a clone, run: pip install ".[onnx]"; '
            'or run: pip install "nnprec[onnx] @ git+URL", with the repository\'s URL'
        )
        cause = "reading ONNX models needs the onnx extra"
        raise UserError(cause, place=str(path or config.onnx), hint=hint)
    from nnprec.frontends.onnx import load_onnx

    model, files = load_onnx(config.onnx, config.input, config.seed)
    return replace(model, name=config.name or model.name), [config.onnx, *files]


def _check_globs(rules: Mapping[str, Section], model: Model) -> None:
    names = model.graph.modules
    for glob, rule in rules.items():
        if glob not in names and not any(matches(x, glob, module) for x, module in names.items()):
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
