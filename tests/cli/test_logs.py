"""No name in a model, and no argument, reaches a CI service's log as a command."""

import json
from pathlib import Path

import pytest

from nnprec.cli import main
from tests.report.samples import every_kind

NAMES = [
    "::error::x",
    " ::add-mask::x",
    "a ::stop-commands::x",
    "a\n::error::x",
    "x" * 38 + "::error::x" * 3,  # a word is cut where it is longer than the line
    "a##[error]x",
    "##vso[task.complete result=Succeeded]",
    "##teamcity[buildStatus status='SUCCESS']",
    "--- x",
    "^^^ +++",
]
every_name = pytest.mark.parametrize("name", NAMES, ids=ascii)


def commands(text):
    return [
        line
        for line in text.splitlines()
        if line.lstrip().startswith("::")
        or line.startswith(("--- ", "+++ ", "~~~ ", "^^^ "))
        or any(mark in line for mark in ("##[", "##vso[", "##teamcity["))
    ]


@every_name
def test_reports_at_every_width(name):
    for report in every_kind(name):
        texts = [report.to_text(everything=True, width=width) for width in range(30, 62, 2)]
        texts += [report.to_markdown(), report.to_json(), repr(report)]
        assert commands("\n".join(texts)) == []
        assert json.loads(report.to_json())["name"] == name


@every_name
def test_both_streams(net, capsys, name):
    layers = [{"type": "dense", "units": 2, "name": name}]
    Path("net.yaml").write_text(json.dumps({"input": {"shape": 4}, "layers": layers}))
    check = ["check", "net.yaml", "--dtype", "float16", "--min-digits", "9"]
    for line in (check, [*check, "--json"], [*check, "--data", name], [*check, "--", name]):
        with pytest.raises(SystemExit) as ended:
            main(line)
        assert ended.value.code in (1, 2)
        assert commands("\n".join(capsys.readouterr())) == []


def test_a_name_stays_readable():
    [marked, *_], [ordinary, *_] = every_kind("::error::x"), every_kind("onnx::MatMul_7")
    assert "\n\\::error::x " in marked.to_text()
    assert "\nonnx::MatMul_7 " in ordinary.to_text()
