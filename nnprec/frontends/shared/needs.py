"""What a command will ask of a model. Tracing is slow, so a PyTorch model gets no more of it."""

from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class Needs:
    dtypes: Sequence[str] = ()  # those that it runs if the user names none
    adds: bool = False  # it also runs them beside a lone dtype in the user's file
    verdict: bool = False  # so the text must be the user's
    module_outputs: bool = False  # the graph must name each module's outputs


# Every dtype but autocast and `declared` is run in the mode of one of these, or in float32's.
ANY_DTYPE = Needs(("float16", "bfloat16"), adds=True)
