"""Everything that a command needs: the user's files, with their options applied."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from importlib.util import find_spec
from pathlib import Path
from typing import TypeVar

from nnprec.engine.globs import matches
from nnprec.engine.model import Model
from nnprec.engine.precision import Precision
from nnprec.errors import UserError, nearest
from nnprec.io.config import BudgetConfig, Config, PrecisionConfig, read_config
from nnprec.io.config.document import from_option
from nnprec.io.config.input import Data
from nnprec.io.config.section import Section
from nnprec.io.network import load_network

S = TypeVar("S", bound=Section)


@dataclass(frozen=True)
class Job:
    model: Model
    config: Config  # with the options applied
    files: tuple[Path, ...]  # all that were read, so that nothing overwrites them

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
    path: Path | str,
    *,
    dtypes: Sequence[str] = (),
    settings: Sequence[str] = (),
    precision: Path | str | None = None,
    data: Data | str | None = None,
    weights: Path | str | None = None,
    samples: int | None = None,
    seed: int | None = None,
    exclude_columns: Sequence[str] = (),
) -> Job:
    """`path` is a YAML or .onnx file. The other arguments are the options, which win over it."""
    path = Path(path)
    is_onnx = path.suffix.lower() == ".onnx"
    config = Config.model_validate({"onnx": path}) if is_onnx else read_config(path)
    # What an option replaces is still the user's file, and still protected.
    files = [path, config.weights, config.input.data, precision and Path(precision)]
    if config.onnx and weights is not None:
        raise UserError("an ONNX model has its own weights", place="--weights")
    config = _with_options(config, weights=weights, seed=seed).model_copy(
        update={
            "input": _with_options(
                config.input, data=data, samples=samples, exclude_columns=exclude_columns or None
            ),
            "precision": _precision(config, precision, settings, dtypes),
        }
    )
    model, read = _load_model(config, path)
    if config.precision:
        _check_globs(config.precision.layers or {}, model)
    if config.budget:
        _check_globs(config.budget.layers, model)
    targets = config.train.targets.file if config.train else None
    files += [config.weights, config.input.data, targets, *read]
    return Job(model, config, tuple(dict.fromkeys(f for f in files if isinstance(f, Path))))


def _with_options(section: S, **options: object) -> S:
    for key, value in options.items():
        if value is not None:
            option = from_option("--" + key.replace("_", "-"), key, value)
            section = section.overridden(section.model_validate(option))
    return section


def _precision(
    config: Config, file: Path | str | None, settings: Sequence[str], dtypes: Sequence[str]
) -> PrecisionConfig | None:
    block = config.precision
    if file is not None and (block := read_config(Path(file)).precision) is None:
        raise UserError("the file has no `precision:` block", place=str(file))
    if not settings and not dtypes:
        return block
    block = (block or PrecisionConfig.model_validate({})).with_settings(settings)
    return _with_options(block, dtype=dtypes or None)


def _load_model(config: Config, path: Path) -> tuple[Model, list[Path]]:
    if config.onnx is None:
        return load_network(config, config.name or path.stem), []
    if find_spec("onnx") is None:
        hint = (
            'in a clone, run: pip install ".[onnx]"; '
            'or run: pip install "nnprec[onnx] @ git+URL", with the repository\'s URL'
        )
        raise UserError("reading ONNX models needs the onnx extra", place=str(path), hint=hint)
    from nnprec.io.onnx import load_onnx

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
