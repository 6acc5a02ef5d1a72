"""The one budget of effort: how much work each task may take, and a note wherever that bit.

A large job gets fewer samples or draws, and never another method. Work is counted in terms of a
dot product, about 1e10 to the second, and not by the clock, so that results repeat.
"""

from enum import Enum

from nnprec.engine.program import Program

SECOND = 1e10
_USUAL_BATCH = 32  # evaluations, which share Python's cost for each step


class Allowance(Enum):
    """The work, and what the report says if it was too little."""

    PILOT = 1e7, ""
    MATCHING = 5e7, ""  # of a converted model's layers with its original's
    REAL_RUN = 5e8, ""  # each run says how many samples it had
    MPMATH_CHECK = 0.2 * SECOND, ""  # the report always says how the reference was checked
    MPMATH_INSTEAD = 1 * SECOND, ""  # as the whole reference, where it has had to help
    MPMATH_IF_NEEDED = 120 * SECOND, ""
    MPMATH_ON_REQUEST = 7200 * SECOND, ""
    PREDICTION = 3e9, "the prediction and the shares rest on {:,} of the {:,} samples"
    PROBES = 3e8, ""  # the predicted interval allows for their number
    INPUT_PROBES = 1e10, ""  # where the input's error is declared, and so is the question
    INPUT_ROUNDING = 2e8, ""  # for measuring its gain where it is not
    CAUSES = 2e8, "causes were sought in the worst {:,} of {:,} suspect samples"
    SUSPECTS = 0.9 * SECOND, ""  # what Python spends on one experiment with each of those samples
    SOUND_RUNS = 1.8e8, "no causes were sought where a run is good enough"
    WIDENING = 1e7, "blame was tested on the worst {:,} of the {:,} samples"
    BLAME_SEARCH = 1e10, "the search for the layers to blame stopped after {:,} runs"
    REMEDY_SEARCH = 2e10, "the search for a remedy was cut short"
    SHARED_BITS = 60 * SECOND, ""  # the search for a converter's bits says so itself
    SEPARATE_BITS = 3 * SECOND, ""  # for each feature's own
    VERIFY_DRAWS = 1e9, "{:,} correct implementations were simulated, in place of {:,}"
    KERNEL_DRAWS = 1.5e8, ""  # a test suite asks for them thousands of times
    TOLERANCE = 1e8, ""  # for one simulated kernel, where an output has only a few values
    LIBRARY_ERRORS = 3e6, ""
    TRAINING = 50 * SECOND, ""  # of a module's run, unless the user says how long it is
    TRAINING_CHECKS = 1.5 * SECOND, ""  # for holding it against float64, and for trying a remedy
    ACCUMULATION = 0.8 * SECOND, ""  # in one step; the report says what part was followed
    SEARCH = 2 * SECOND, ""  # for the input with the largest error
    PROOF = 12 * SECOND, ""  # a bound is then only looser
    TRIAL_PROOFS = 20 * SECOND, ""  # of all the runs that one search tries, once one has passed
    SHORT_PROOF = 2.5 * SECOND, ""  # of each run after those, and of ranges alone
    PROOF_STEP = 0.5 * SECOND, ""  # for tightening one step's values, in one box


def affordable(allowance: Allowance, each: float, most: int, least: int = 0) -> int:
    """How often work that costs `each` can be done."""
    return min(max(int(allowance.value[0] / each), least), most)


def is_large(program: Program) -> bool:
    """Then a command does only the work that its answer needs. A long recurrence is large too."""
    return not affordable(Allowance.SOUND_RUNS, program.batch_work(_USUAL_BATCH) / _USUAL_BATCH, 1)


def mpmath_work(program: Program) -> float:
    """Of one evaluation. mpmath takes 0.6 us for a term, 1.5 for a weight and 8 for a function."""
    stored = sum(node.size for node in program.nodes if node.op == "cast" and node.constant)
    values = program.values + program.shared_values
    own = 1e-6 * SECOND * (0.6 * program.terms + 1.5 * stored + 8 * values)
    if original := program.original:
        return own + mpmath_work(original) * -(-program.graph.rows // original.graph.rows)
    return own


class Shortcuts:
    """Where the budget bit, for the report."""

    def __init__(self) -> None:
        self._notes: dict[Allowance, str] = {}

    def note(self, allowance: Allowance, got: int, wanted: int) -> None:
        if got < wanted:
            self._notes[allowance] = str.format(allowance.value[1], got, wanted)

    def phrases(self) -> list[str]:
        return list(self._notes.values())
