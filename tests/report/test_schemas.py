import json
from pathlib import Path

import pytest
from jsonschema import Draft202012Validator
from ruamel.yaml import YAML

import nnprec
from nnprec.report.schemas import schemas

ROOT = Path(__file__).parents[2]


def validator(name):
    schema = json.loads((ROOT / "docs/schemas" / f"{name}.schema.json").read_text())
    return Draft202012Validator(schema)


def rules(text):
    """Without the remarks, of which each release of pydantic writes others."""

    def plain(pairs):
        remarks = ("description", "format")
        pairs = [pair for pair in pairs if pair != ("additionalProperties", True)]  # the default
        return {key: x for key, x in pairs if key not in remarks or not isinstance(x, str)}

    return json.loads(text, object_pairs_hook=plain)


def test_the_published_schemas_are_current():
    for name, text in schemas().items():
        published = json.loads((ROOT / "docs/schemas" / name).read_text())
        assert rules(json.dumps(published)) == rules(text), "run `make schemas`"
        Draft202012Validator.check_schema(published)


def test_real_reports_validate():
    healthy, broken = ROOT / "configs/100-10-1.yaml", ROOT / "configs/overflow.yaml"
    reports = [
        nnprec.analyze(healthy, dtype="float32", samples=4),
        nnprec.analyze(broken, measure=False),
        nnprec.compare(healthy, dtype="float16,bfloat16", min_digits=2.6),
        nnprec.check(broken, min_digits=2),
    ]
    for report in reports:
        validator("report").validate(json.loads(report.to_json()))
    wrong = reports[0].to_dict()
    wrong["runs"][0]["output"]["digits"] = "many"
    assert not validator("report").is_valid(wrong)


@pytest.mark.parametrize("path", sorted(ROOT.glob("configs/*.yaml")), ids=lambda path: path.stem)
def test_the_examples_validate(path):
    config = YAML(typ="safe").load(path)
    validator("config").validate(config)
    assert not validator("config").is_valid({**config, "layer": []})
