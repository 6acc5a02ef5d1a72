"""`ap_fixed<W,I,Q,O>` as a recipe: every value and every sum in one format, as hls4ml has them."""

import re
from typing import Any

from nnprec.errors import UserError
from nnprec.numerics.formats import Format, parse_format

ROUNDINGS = {
    "AP_TRN": "down",
    "AP_TRN_ZERO": "toward_zero",
    "AP_RND": "nearest_up",
    "AP_RND_ZERO": "nearest_zero",
    "AP_RND_MIN_INF": "nearest_down",
    "AP_RND_INF": "nearest_away",
    "AP_RND_CONV": "nearest_even",
}
OVERFLOWS = {"AP_WRAP": "wrap", "AP_SAT": "saturate"}
_DEFAULTS = ["AP_TRN", "AP_WRAP", "0"]
_NAME = re.compile(r"(?:ap_)?(u?fixed)<([^<>,]*),([^<>,]*)((?:,[^<>,]*){0,3})>")


def is_hls(name: str) -> bool:
    """hls4ml's own settings leave out the `ap_`."""
    return bool(re.match(r"ap_u?fixed|u?fixed\s*<", name.strip().lower()))


def hls_name(text: str) -> str:
    """As reports spell it, without the modes that are defaults."""
    kind, word, modes = _parts(text)
    while modes and modes[-1] == _DEFAULTS[len(modes) - 1]:
        modes.pop()
    return f"{kind}<{','.join([word, *modes])}>"


def in_format(text: str, format: Format) -> str:
    """The type with these modes and another format."""
    kind, modes = "ap_fixed" if format.lowest < 0 else "ap_ufixed", ",".join(_parts(text)[2])
    return hls_name(f"{kind}<{format.bits},{format.integer_bits},{modes}>")


def hls_recipe(text: str) -> dict[str, Any]:
    """Each product is rounded to the accumulator, which starts from the bias."""
    kind, word, (rounding, overflow, _) = _parts(text)
    return {
        "storage": parse_format(f"{kind}<{word}>").name,
        "accumulate": "storage",
        "order": "sequential",
        "fma": False,
        "bias_first": True,
        "rounding": ROUNDINGS[rounding],
        "weight_rounding": ROUNDINGS[rounding],
        "overflow": OVERFLOWS[overflow],
    }


def _parts(text: str) -> tuple[str, str, list[str]]:
    if not (match := _NAME.fullmatch("".join(text.lower().split()))):
        hint = "write ap_fixed<16,6> or ap_fixed<16,6,AP_RND,AP_SAT>, in quotes for a shell"
        raise UserError(f"cannot read the dtype '{text}'", hint=hint)
    given = [
        x if x.isdigit() else "AP_" + x.upper().removeprefix("AP_") for x in match[4].split(",")[1:]
    ]
    modes = [*given, *_DEFAULTS[len(given) :]]
    for mode, known in zip(modes, (ROUNDINGS, OVERFLOWS, ["0"]), strict=True):
        if mode not in known:
            raise UserError(f"'{text}' has the mode {mode}", hint=f"there, use {', '.join(known)}")
    format = parse_format(f"{match[1]}<{match[2]},{match[3]}>")
    return f"ap_{match[1]}", f"{format.bits},{format.integer_bits}", modes
