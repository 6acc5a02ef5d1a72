"""Records as CSV that a spreadsheet opens without running any of it."""

import csv
import io
from collections.abc import Mapping, Sequence

from nnprec.report.document import visible

Record = Mapping[str, str | float | None]


def render(records: Sequence[Record]) -> str:
    text = io.StringIO()
    writer = csv.DictWriter(text, records[0])
    writer.writeheader()
    writer.writerows({key: _inert(value) for key, value in record.items()} for record in records)
    return text.getvalue()


def _inert(value: str | float | None) -> str | float | None:
    if not isinstance(value, str):
        return value
    text = visible(value)
    return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) else text
