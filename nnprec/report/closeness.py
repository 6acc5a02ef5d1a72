"""The message of a failed `assert_close`."""

import math
from typing import TYPE_CHECKING

from nnprec.report.phrases import sentence

if TYPE_CHECKING:
    from nnprec.questions.verify.kernel import Mismatch


def mismatch_message(name: str, function: str, dtype: str, mismatch: "Mismatch") -> str:
    """`name` is as Python would spell the tensor."""
    found, lines = mismatch.judgement, [f"{name} is not {function} with {dtype} rounding."]
    if found.digits is not None:
        lines.append(
            f"It keeps {found.digits:.2f} digits, where a correct kernel keeps about "
            f"{found.expected_digits:.2f}, and at least {found.min_digits:.2f}."
        )
    if found.outcome == "nonfinite":
        lines.append(
            "It has a NaN or an infinity."
            if math.isfinite(mismatch.exact)
            else "The exact result is itself not finite."
        )
    elif not found.message.startswith("it keeps"):  # there is only one sample
        reason = found.message.replace(", first in sample 0", "").replace(" in sample 0", "")
        lines.append(sentence(reason.capitalize()))
    place = ", ".join(map(str, mismatch.index)) or "()"
    shown = 17 if found.digits is None else min(math.ceil(found.expected_digits or 0) + 3, 17)
    actual, exact = (f"{x:.{shown}g}" for x in (mismatch.actual, mismatch.exact))
    lines.append(f"The worst place is {name}[{place}]: {actual}, where {exact} is exact.")
    return "\n".join(lines)
