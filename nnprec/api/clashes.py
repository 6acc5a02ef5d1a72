"""An option wins over the file, so it would also undo `--vary` on the same key. That is refused."""

from collections.abc import Iterator, Mapping

from nnprec.api.options import Options, settings
from nnprec.config import BudgetConfig, Limits, PrecisionConfig
from nnprec.config.edits import KeyPath
from nnprec.config.precision import LayerPrecision
from nnprec.config.section import Section
from nnprec.config.settings import Settings, with_settings
from nnprec.errors import UserError

Names = tuple[str | int, ...]

_KEYS = (
    ("dtype", "precision.dtype"),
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


def set_by_options(
    options: Options, budget: Settings | None, min_digits: float | None
) -> list[tuple[str, Names]]:
    """Each key that an option sets, after that option's name."""
    given = {name for name, x in options.items() if x is not None}
    given -= {name for name, x in options.items() if isinstance(x, list | tuple) and not x}
    return [
        *((f"--{x.replace('_', '-')}", (*key.split("."),)) for x, key in _KEYS if x in given),
        *_settings("--set", "precision", PrecisionConfig, LayerPrecision, options.get("set")),
        *_settings("--budget", "budget", BudgetConfig, Limits, budget),
        *[("--min-digits", ("budget", "min_digits"))] * (min_digits is not None),
    ]


def refuse_clashes(varied: list[tuple[str, KeyPath]], taken: list[tuple[str, Names]]) -> None:
    """Two keys clash if they are the same, or if one is inside the other."""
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
