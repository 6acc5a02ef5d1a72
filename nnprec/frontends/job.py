"""Everything that a command needs: the user's files, with their options applied."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from importlib.util import find_spec
from pathlib import Path
from typing import Any, TypeVar

from nnprec.config import BudgetConfig, Config, Limits, PrecisionConfig, read_config
from nnprec.config.document import from_option, from_python
from nnprec.config.edits import Edit, edited
from nnprec.config.input import Data, InputConfig
from nnprec.config.module import HubName, names_module
from nnprec.config.precision import LayerPrecision
from nnprec.config.section import Section
from nnprec.config.settings import Settings, with_settings
from nnprec.config.train import TrainConfig
from nnprec.data.checkpoints import checkpoint_files
from nnprec.engine.model import Model
from nnprec.errors import UserError, nearest
from nnprec.frontends.output_kinds import output_kinds
from nnprec.frontends.recipes import check_recipes, is_plan
from nnprec.frontends.true_values import within_domain
from nnprec.frontends.yaml.network import load_network
from nnprec.precision.globs import matches
from nnprec.precision.keys import DECLARED, Precision
from nnprec.precision.modes import mode_of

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
    edits: Sequence[Edit] = (),
    like: Job | None = None,
    module_outputs: bool = False,
) -> Job:
    """`source` is a YAML or .onnx file, or a mapping. The options win over it and its `edits`.

    `like` is a job that differs only in its precision, whose model need not be loaded again.
    `module_outputs` asks a PyTorch model's graph to name each module's outputs.
    """
    source = Path(source) if isinstance(source, str) else source
    path = source if isinstance(source, Path) else None
    own = own_config(source, edits)
    if own.imported and weights is not None:
        raise UserError(f"{own.imported} has its own weights", place="--weights")
    if original := original or own.original:  # so the file is run as it is
        chosen = _precision(own, precision, settings, dtypes, edits)
        dtypes = dtypes if chosen.dtype or chosen.storage or not own.imported else [DECLARED]
    config = with_options(own, weights=weights, seed=seed).model_copy(
        update={
            "input": with_options(
                _without_replaced(own.input, data, text),
                data=data,
                text=text,
                tokens=tokens,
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
    config.input.refuse_mixed_sources()
    if config.module is None:
        config.input.refuse_text()
    for train in filter(None, (own.train, config.train)):  # a column of targets is never an input
        config = config.model_copy(update={"input": train.targets.withheld_from(config.input)})
    modes = _modes(config)
    if like and (config.module is None or modes == _modes(like.config)):
        model, read = like.model, list(like.files)
    else:
        model, read = _load_model(config, path, modes, module_outputs)
        model = within_domain(model)
        if original:
            model, its_files = _with_original(model, original)
            read += its_files
    model = replace(model, output_kinds=output_kinds(config, output_kind, model))
    if config.precision:
        _check_globs(config.precision.layers or {}, model)
        planned = is_plan(path if precision is None and _is_yaml(source) else precision)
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
    if isinstance(source, Path) and names_module(str(source)):
        document = from_python({"module": str(source)}, str(source))
        return Config.model_validate(edited(document, edits))
    return read_config(source, edits)


def _is_yaml(source: object) -> bool:
    return not (_is_onnx(source) or names_module(str(source)))


def _is_onnx(source: object) -> bool:
    return isinstance(source, Path) and source.suffix.lower() == ".onnx"


def _named_files(config: Config) -> list[object]:
    targets = config.train and config.train.targets.file
    weights = checkpoint_files(config.weights) if isinstance(config.weights, Path) else []
    return [*weights, config.input.data, config.input.text, config.input.calibration, targets]


def _without_replaced(input: InputConfig, data: object, text: object) -> InputConfig:
    """The samples that an option gives replace the file's, of whichever kind those are."""
    replaced = ["text", "tokens"] * (data is not None)
    replaced += ["data", "distribution", "shape"] * (text is not None)
    return input.model_copy(update=dict.fromkeys(replaced))


def _with_targets(train: TrainConfig | None, targets: object) -> TrainConfig:
    return (train or TrainConfig.model_validate({})).with_options(targets=targets)


def with_options(section: S, **options: object) -> S:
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
    return with_options(block, dtype=dtypes or None)


def _modes(config: Config) -> list[str]:
    """Those in which a PyTorch model may be run. A command may add dtypes to a file's."""
    block = config.precision or PrecisionConfig.model_validate({})
    chosen = (block.place("dtype") or "").startswith("--")
    dtypes = [*(block.dtype or ()), *("float16", "bfloat16") * (not chosen)]
    rules = [rule.given() for rule in (block.layers or {}).values()]
    every = [{"dtype": x, **block.given(), **rule} for x in dtypes for rule in [{}, *rules]]
    # A rule that widens a layer to float64, as a remedy may, widens all of it.
    return [
        *dict.fromkeys(mode_of(x) for x in every if x["dtype"] != "float64" or "float64" in dtypes)
    ]


def _load_model(
    config: Config, path: Path | None, modes: Sequence[str], module_outputs: bool
) -> tuple[Model, list[Path]]:
    if config.onnx:
        require("onnx", "reading ONNX models", str(path or config.onnx))
        from nnprec.frontends.onnx import load_onnx

        model, files = load_onnx(config.onnx, config.input, config.seed)
        files = [config.onnx, *files]
    elif config.module is not None:
        require("torch", "reading PyTorch models", str(path or "model"))
        if isinstance(config.module, HubName):
            require("torch", "reading Hugging Face models", str(config.module), "transformers")
        from nnprec.frontends.torch import load_torch

        model, files = load_torch(config.module, config.input, config.seed, modes, module_outputs)
    else:
        return load_network(config, config.name or (path.stem if path else "")), []
    return replace(model, name=config.name or model.name), files


def _with_original(model: Model, source: Path | Mapping[str, Any]) -> tuple[Model, list[Path]]:
    from nnprec.frontends.original import with_original  # which loads numba
    from nnprec.frontends.original.ports import blaming_the_pair, samples_for_original

    own, path = own_config(source), source if isinstance(source, Path) else None
    shape = None if own.imported else own.input.shape
    input = InputConfig.model_validate({"data": samples_for_original(model), "shape": shape})
    with blaming_the_pair():
        original, files = _load_model(own.model_copy(update={"input": input}), path, [], False)
    if original.quantised:
        cause = "the original is quantised itself"
        hint = "give the floating-point model after --original, and the quantised one first"
        raise UserError(cause, place=str(path or "original"), hint=hint)
    named = (file for file in (path, *_named_files(own)) if isinstance(file, Path))
    return with_original(model, original), [*named, *files]


def require(extra: str, purpose: str, place: str, package: str | None = None) -> None:
    if find_spec(package or extra) is None:
        hint = (
            f'in a clone, run: pip install ".[{extra}]"; '
            f'or run: pip install "nnprec[{extra}] @ git+URL", with the repository\'s URL'
        )
        raise UserError(f"{purpose} needs the {extra} extra", place=place, hint=hint)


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
