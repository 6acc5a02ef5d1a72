"""What a command will ask of a model. Tracing is slow, so a PyTorch model gets no more of it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from nnprec.graph.nodes import INPUT_LAYER, Graph
from nnprec.numerics.formats import canonical
from nnprec.precision.keys import Precision
from nnprec.precision.modes import modes_of


@dataclass(frozen=True)
class Needs:
    dtypes: Sequence[str] = ()  # those that it runs if the user names none
    adds: bool = False  # it also runs them beside a lone dtype in the user's file
    verdict: bool = False  # so the text must be the user's
    module_outputs: bool = False  # the graph must name each module's outputs
    step: bool = False  # the graph must be a training step, with the gradients as its outputs
    # Whether the first mode's graph already settles the answer for these precisions. The model
    # then has no other mode and no real run, so it must not be simulated.
    is_settled: Callable[[Graph, Sequence[Precision]], bool] = lambda *_: False


@dataclass(frozen=True)
class Modes:
    """How a PyTorch model is run, for some precisions."""

    names: tuple[str, ...] = ()
    on_cpu: bool = False  # all of them are
    input_type: str | None = None  # that a rule in all of them gives the inputs
    precisions: Sequence[Precision] = field(default=(), compare=False)

    @classmethod
    def of(cls, precisions: Sequence[Precision]) -> "Modes":
        first, *others = {_input_type(precision) for precision in precisions} or {None}
        devices = {precision.keys.get("device") for precision in precisions}
        input_type = None if others else first
        return cls(tuple(modes_of(precisions)), devices == {"cpu"}, input_type, precisions)


def _input_type(precision: Precision) -> str | None:
    """Only a wider type can change what the model does, so 16-bit ones are of no concern."""
    glob = precision.rule_for(INPUT_LAYER)
    rule = {} if glob is None else precision.layers[glob]
    named = rule.get("storage") or rule.get("dtype")
    return next((x for x in ("float32", "float64") if named and canonical(named) == x), None)


# Every dtype but autocast and `declared` is run in the mode of one of these, or in float32's.
ANY_DTYPE = Needs(("float16", "bfloat16"), adds=True)
