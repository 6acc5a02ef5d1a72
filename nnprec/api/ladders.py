"""The dtypes that `compare` tries unless it is told, which suit the kind of model."""

import math

from nnprec.api.task import Task
from nnprec.frontends.recipes import is_idle
from nnprec.graph.nodes import Graph
from nnprec.graph.products import heads, vocabularies, weighted_layers
from nnprec.numerics.formats import fixed_point

USUAL = ("float32", "tf32", "float16", "bfloat16", "int8", "fp8", "mxfp8", "nvfp4")
LANGUAGE = ("float16", "bfloat16", "fp8-dynamic", "int8-dynamic", "q8_0", "nvfp4", "nf4", "q4_0")
SMALL = ("float32", "float16", "bfloat16", "int8", "fp8")  # and fixed point

_SMALL_MODEL = 100_000  # parameters, which at 16 bits fit in a microcontroller's flash
_WORDS = (16, 32)


def ladder_for(task: Task) -> list[str]:
    model = task.job.model
    graph = model.graph
    small = _is_small(graph)
    if model.text or heads(graph) or (vocabularies(graph) and not small):
        dtypes = [*LANGUAGE]
    else:
        dtypes = [*SMALL, *_fixed_point(task)] if small else [*USUAL]
        if not task.job.config.imported:  # its double-double reference is slow at a real size
            dtypes.insert(0, "float64")
    return [dtype for dtype in dtypes if not is_idle(dtype, graph)]


def _is_small(graph: Graph) -> bool:
    count = sum(node.size for node in graph.nodes if node.is_parameter)
    return count <= _SMALL_MODEL and bool(weighted_layers(graph))


def _fixed_point(task: Task) -> list[str]:
    """The shortest word that holds the largest value with a bit to spare, and has a fraction."""
    from nnprec.diagnose.ranges import FIXED_HEADROOM, largest_stored  # loads numba

    with task.setup() as setup:
        reference = setup.reference(task.job.model, task.job.precisions(["float32"]))
        peak = largest_stored(reference)
    whole = max(math.frexp(peak * FIXED_HEADROOM)[1], 0) + 1
    return [fixed_point(whole, bits - whole).name for bits in _WORDS if whole < bits][:1]
