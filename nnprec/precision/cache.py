"""The key `kv_cache`. Among the keys it is text: a format, or `{keys: q8_0, values: q4_0}`."""

import re
from collections.abc import Mapping

from nnprec.precision.mappings import overlaid

CACHE_KEY = "kv_cache"
PARTS = ("keys", "values")
UNROUNDED = "storage"  # attention reads the part as it would with no cache


def parts_of_cache(text: str) -> dict[str, str]:
    """The format's name for each part that it sets."""
    match = re.fullmatch(r"\{(?:keys: (?P<keys>.+?))?(?:, )?(?:values: (?P<values>.+))?\}", text)
    if match is None:
        return dict.fromkeys(PARTS, text)
    return {part: name for part, name in match.groupdict().items() if name}


def spelt_cache(parts: Mapping[str, str]) -> str:
    if parts.get("keys") == parts.get("values"):
        return parts["keys"]
    return "{" + ", ".join(f"{part}: {parts[part]}" for part in PARTS if part in parts) + "}"


def overlaid_cache(old: str, new: str) -> str:
    """A part that is not named keeps its format."""
    before, changed = parts_of_cache(old), parts_of_cache(new).items()
    return spelt_cache(before | {part: overlaid(before.get(part, ""), x) for part, x in changed})
