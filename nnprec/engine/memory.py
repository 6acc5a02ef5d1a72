"""Estimates the memory that a job needs before it starts."""

import os
import re

from nnprec.engine import cgroups
from nnprec.engine.constants import CACHE_BYTES
from nnprec.engine.model import Model
from nnprec.engine.program import STAGE_VALUES, Program
from nnprec.errors import UserError

MOST_GROUPS = 10_000  # of samples whose figures are kept apart
_GIGABYTE = 1e9
_STATISTICS = 8  # numbers for each layer, group and run
# In float64, beside a stage's values: a step's probes and errors; a weight's rounding and error.
_LARGEST_COPIES, _WEIGHT_COPIES = 8, 3


def threads_that_fit(model: Model, program: Program, runs: int, paired: bool, most: int) -> int:
    """`paired` is whether the reference's values take two float64 each."""
    number, nodes = 16 if paired else 8, program.graph.nodes
    read = (nodes[arg] for node in program.live for arg in node.args if arg in program.frozen)
    weight = _WEIGHT_COPIES * max((node.size for node in read), default=0)
    # The backward pass also keeps what each stage starts from.
    checkpoints = sum(nodes[i].size for i in set[int]().union(*(x.kept for x in program.stages(1))))
    values = program.width + _LARGEST_COPIES * program.largest + checkpoints
    others = max(4 * STAGE_VALUES, program.batch_values if model.evaluations > 1 else 0)
    thread = number * (values + weight + min(others, model.evaluations * program.values))
    groups = min(model.samples.count, MOST_GROUPS)
    shared = 8 * _STATISTICS * len(program.results) * groups * runs
    if not program.cache.streams:
        shared += min(CACHE_BYTES, program.weights * (number + 4 * runs))
    if shared + most * thread < _GIGABYTE / 4 and "NNPREC_MEMORY" not in os.environ:
        return most
    free = free_bytes()
    if shared + thread <= free:
        return min(most, int((free - shared) // thread))

    part = (free - shared - thread + number * values) / (number * values)
    if shared > thread:
        hint = f"about {int(groups * max(free - thread, 0) / shared):,} samples would fit"
    elif part <= 0:
        hint = "its largest weights alone do not fit, so it needs a larger machine"
    elif model.graph.rows > 1:
        hint = f"a batch of about {int(model.graph.rows * part):,} samples would fit"
    else:
        hint = f"layers with about {part:.1%} as many values would fit: take smaller samples"
    cause = f"this job needs about {(shared + thread) / _GIGABYTE:,.1f} GB of memory"
    raise UserError(
        f"{cause}, and {free / _GIGABYTE:,.1f} GB are free", place=model.name, hint=hint
    )


def free_bytes() -> float:
    """The least of what the machine, its cgroups and `ulimit -v` leave. NNPREC_MEMORY is in GB."""
    import psutil

    if given := os.environ.get("NNPREC_MEMORY"):
        if not (number := re.fullmatch(r"\s*(\d*\.?\d+(?:e-?\d+)?)\s*(?:GB?)?\s*", given, re.I)):
            raise UserError(f"expected a number of GB, not '{given}'", place="NNPREC_MEMORY")
        return float(number[1]) * _GIGABYTE
    process = psutil.Process()
    used = process.memory_info()
    free = [psutil.virtual_memory().available, cgroups.memory_left(used.rss)]
    if hasattr(psutil, "RLIMIT_AS") and (limit := process.rlimit(psutil.RLIMIT_AS)[0]) > 0:
        free.append(limit - used.vms)
    return float(min(free))
