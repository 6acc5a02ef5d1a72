"""What counts as harm. Verdicts, findings and reports all ask here, so they agree.

The one unit is the digit. A value is broken if it keeps under one, and a part stands out if it
keeps one fewer than its whole. Logits and embeddings go by their `health` instead, which
`measure/vectors.py` finds in the same spirit: they work if they keep nine tenths of what they say.
So do gradients, in `measure/gradients.py`.
"""

from nnprec.results import Harm, IntegerOutput, OutputResult

FLOOR = 1.0  # digits: with fewer, a value is broken
APART = 1.0  # digits, by which a part stands out from its whole, or a run from ordinary rounding
SMALL = 0.1  # the same as a ratio: a broken value's least relative error, or a size a digit down
MOST = 0.5  # of a whole: a cause with this share of an error is to blame for it
LEAST_AGREEMENT = 1 - SMALL  # of labels, which have no digits
# exp(KL) is the factor by which the perplexity of the model's own text grows. Over a large
# vocabulary, a tenth of what logits say would let it double. This allows 5%.
MOST_KL = 0.05


def is_broken(digits: float | None) -> bool:
    """None, which nothing measured, is no proof of a digit."""
    return (digits or 0.0) < FLOOR


def stands_out(part: float, whole: float) -> bool:
    """Both are digits."""
    return part <= whole - APART


def is_far_below(part: float, whole: float) -> bool:
    """Terms that cancel cost any value one digit now and then. Two are harm, however many stay."""
    return part <= whole - 2 * APART


def is_judged(output: OutputResult) -> bool:
    """One that is exempt counts only if it is not finite."""
    return not output.exempt or bool(output.nonfinite_samples)


def is_usable(output: OutputResult | IntegerOutput) -> bool:
    if isinstance(output, OutputResult) and not is_judged(output):
        return True
    if isinstance(output, OutputResult) and output.health:
        return output.health == "works"
    if isinstance(output, IntegerOutput) and output.digits is None:
        return output.agreement >= LEAST_AGREEMENT
    return not is_broken(output.digits)


def is_breaking(harm: Harm | None) -> bool:
    """Whether an error with this harm leaves its part unusable. One with no figure does."""
    if harm is None:
        return True
    return harm.health != "works" if harm.health else is_broken(harm.digits)
