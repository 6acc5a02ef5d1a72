"""JSON Schemas, generated from the types. `make schemas` writes them into docs/schemas/."""

import json
import sys
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter
from pydantic.json_schema import GenerateJsonSchema

from nnprec.config.file import Config
from nnprec.report.analysis import Analysis
from nnprec.report.comparison import Comparison
from nnprec.report.planning import Planning
from nnprec.report.training import Training
from nnprec.report.varied import VariedComparison
from nnprec.report.verdict import Verdict
from nnprec.report.verification import Verification
from nnprec.results import Report

_DIALECT = {"$schema": "https://json-schema.org/draft/2020-12/schema"}
_REPORTS: dict[str, type[Report]] = {
    "analyze": Analysis,
    "compare": Comparison,
    "compare --vary": VariedComparison,
    "check": Verdict,
    "plan": Planning,
    "verify": Verification,
}


def schemas() -> dict[str, str]:
    """Each file's name and text."""
    documents = {"config": Config.model_json_schema(), "report": _report_schema()}
    documents["training"] = _schema(Training)
    return {
        f"{name}.schema.json": json.dumps(_DIALECT | schema, indent=1) + "\n"
        for name, schema in documents.items()
    }


class _JsonFields(GenerateJsonSchema):
    def field_is_present(self, field: Any) -> bool:
        return not field.get("serialization_exclude")  # which is what NOT_IN_JSON sets


def _schema(kind: type) -> dict[str, Any]:
    return TypeAdapter(kind).json_schema(schema_generator=_JsonFields)


def _report_schema() -> dict[str, Any]:
    """One shape, in which the fields that only some commands add are optional."""
    schema = _schema(Analysis)
    schema["title"] = "Report"
    schema.pop("description", None)
    shared = set(schema["properties"])
    commands: dict[str, list[str]] = {}
    for command, kind in _REPORTS.items():
        own = _schema(kind)
        schema["$defs"] |= own["$defs"]
        for name in (name for name in own["properties"] if name not in shared):
            commands.setdefault(name, []).append(command)
            description = f"Added by {' and '.join(commands[name])}."
            schema["properties"][name] = own["properties"][name] | {"description": description}
    # With --vary these are null where the values differ. Only then does a miss have `varied`.
    varied = _schema(VariedComparison)["properties"]
    schema["properties"] |= {name: varied[name] for name in ("samples", "seed")}
    kinds = [{"$ref": f"#/$defs/{name}"} for name in ("Violation", "VariedViolation")]
    schema["properties"]["misses"]["items"] = {"anyOf": kinds}
    return schema


if __name__ == "__main__":
    for name, text in schemas().items():
        Path(sys.argv[1], name).write_text(text, encoding="utf-8")
