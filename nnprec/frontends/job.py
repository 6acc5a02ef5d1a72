"""Everything that a command needs: the user's files, with their options applied."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from nnprec.config.budget import BudgetConfig, Limits
from nnprec.config.file import Config, is_yaml, own_config
from nnprec.config.input import Data
from nnprec.config.overrides import Settings, input_with, precision_with, with_settings
from nnprec.config.precision import PrecisionConfig
from nnprec.config.train import TrainConfig
from nnprec.config.vary import Edit
from nnprec.data.arrays import is_table
from nnprec.engine.model import Model
from nnprec.errors import UserError
from nnprec.frontends.globs import check_globs
from nnprec.frontends.loading import load_model, load_original, named_files
from nnprec.frontends.output_kinds import output_kinds
from nnprec.frontends.recipes import check_recipes, is_plan
from nnprec.frontends.shared.needs import ANY_DTYPE, Modes, Needs
from nnprec.frontends.true_values import within_domain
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
    train = own.train
    if targets is not None:
        train = (train or TrainConfig.empty()).with_options(targets=targets)
    for each in filter(None, (own.train, train)):  # a column of targets is never an input
        input = each.targets.withheld_from(input)
    own = own.model_copy(update={"original": original})
    limits = with_settings(own.budget or BudgetConfig.empty(), Limits, "--budget", budget)
    config = own.with_options(weights=weights, seed=seed).model_copy(
        update={"input": input, "precision": block, "budget": limits, "train": train}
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
    model = replace(model, output_kinds=output_kinds(config, output_kind, model))
    check_globs(block.layers or {}, model)
    planned = is_plan(path if precision is None and is_yaml(source) else precision)
    check_recipes(block, model.graph, planned=planned)
    check_globs(limits.layers, model)
    # What an option replaces is still the user's file, and still protected.
    files = [path, precision, *named_files(own), *named_files(config), *read]
    paths = tuple(dict.fromkeys(file for file in files if isinstance(file, Path)))
    return Job(model, config, paths, str(path or "model"), served, planned)
