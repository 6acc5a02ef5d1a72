"""Refuses a glob, in `precision:` or `budget:`, that matches none of the model's layers."""

from collections.abc import Mapping

from nnprec.config.section import Section
from nnprec.engine.model import Model
from nnprec.errors import nearest
from nnprec.precision.globs import matches


def check_globs(rules: Mapping[str, Section], model: Model) -> None:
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
