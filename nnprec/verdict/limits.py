"""Each limit beside its figure. Those on logits and embeddings apply only to such outputs."""

from collections.abc import Collection, Iterator
from itertools import zip_longest
from typing import Any, NamedTuple

from nnprec.config.budget import VECTOR_KEYS, Limits
from nnprec.engine.model import Model
from nnprec.engine.vector_outputs import token_inputs, vector_kind
from nnprec.errors import UserError
from nnprec.results import LayerResult, OutputResult

_CAUSAL = (
    "a perplexity needs a causal language model, whose logits have a position and a class for "
    "each token and do not depend on later tokens; max_kl suits any logits"
)


class VectorFigure(NamedTuple):
    field: str
    wording: str


FIGURES = {
    "max_kl": VectorFigure("kl_divergence", "has a KL divergence of {}"),
    "max_perplexity_ratio": VectorFigure("perplexity_ratio", "multiplies the perplexity by {}"),
    "min_cosine": VectorFigure("cosine", "has a least cosine of {}"),
}


def limits_of(limits: Limits) -> dict[str, Any]:
    return {key: x for key in Limits.model_fields if (x := getattr(limits, key)) is not None}


class Held(NamedTuple):
    key: str
    limit: float
    figure: float | None
    wording: str  # with a place for the figure


def held_against(limits: Limits, layer: LayerResult) -> Iterator[Held]:
    """Each limit beside the figure that it applies to."""
    output = layer if isinstance(layer, OutputResult) else None
    for key, limit in limits_of(limits).items():
        if key == "min_digits" and layer.digits_interval:
            wording = "keeps {} digits at the low end of its interval"
            yield Held(key, limit, layer.digits_interval[0], wording)
        elif key in ("min_digits", "min_worst_sample_digits"):
            yield Held(key, limit, layer.worst_sample_digits, "keeps {} digits in its worst sample")
        elif key == "max_lost_digits":
            yield Held(key, limit, layer.lost_digits, "loses {} digits")
        elif key == "min_agreement":
            yield Held(key, limit, output.agreement if output else None, "has an agreement of {}")
        elif key in FIGURES:
            if (figure := figure_for(key, layer)) is not None:
                yield Held(key, limit, figure, FIGURES[key].wording)
        elif len(limit) == 1:
            yield Held(key, limit[0], layer.max_abs_error, "is off by up to {}")
        else:
            errors = (output.feature_max_abs_errors if output else None) or ()
            for feature, (own, error) in enumerate(zip_longest(limit, errors)):
                yield Held(key, own, error, f"is off by up to {{}} in feature {feature}")


def shown(limit: float | tuple[float, ...]) -> str:
    numbers = ", ".join(f"{x:.12g}" for x in (limit if isinstance(limit, tuple) else (limit,)))
    return f"[{numbers}]" if ", " in numbers else numbers


def figure_for(key: str, layer: LayerResult) -> float | None:
    return getattr(layer, FIGURES[key].field, None)


def is_held(limits: Limits, output: OutputResult) -> bool:
    """Whether the user has said, in the output's own figures, how much it may lose."""
    return any(figure_for(key, output) is not None for key in limits.vector_keys)


def require_outputs(limits: Limits, model: Model, outputs: Collection[str], scope: str) -> None:
    """As far as the graph shows. `scope` is the subject of "... is logits", such as "no output"."""
    for key in limits.vector_keys:
        kind = VECTOR_KEYS[key]
        if not any(model.output_kinds.get(name) == kind for name in outputs):
            hint = f"say which is, with --output-kind {next(iter(outputs), 'NAME')}={kind}"
            cause = f"`{key}` is for an output_kind of {kind}, and {scope} has it"
            raise limits.mistake(key, cause, hint if outputs else "name an output's layer")
        if not any(vector_kind(model, name) == kind for name in outputs):
            cause = f"`{key}` needs a last axis of two or more values that depend on the sample"
            raise limits.mistake(key, cause, "use min_digits or max_abs_error")
        if key == "max_perplexity_ratio" and not any(token_inputs(model, x) for x in outputs):
            raise _no_perplexity(limits)


def require_figures(limits: Limits, layers: Collection[LayerResult]) -> None:
    """Only a run shows that a language model is a masked one, or that no token follows another."""
    for key in limits.vector_keys:
        if all(figure_for(key, layer) is None for layer in layers):
            if key == "max_perplexity_ratio":
                raise _no_perplexity(limits)
            raise limits.mistake(key, f"`{key}` cannot be judged: no output has such a figure")


def _no_perplexity(limits: Limits) -> UserError:
    return limits.mistake("max_perplexity_ratio", "this model has no perplexity", _CAUSAL)
