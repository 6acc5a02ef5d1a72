import re
from collections import Counter
from pathlib import Path

import onnx
import pytest

from nnprec.frontends.onnx.operators import OPERATORS
from tests.frontends.onnx.node_cases import UNROLLED, outcomes

PAGE = (Path(__file__).parents[3] / "docs" / "onnx-operators.md").read_text()

# Each stands under "Refused" on that page.
REFUSALS = (
    "training mode",
    "strings and complex",
    "is not a tensor",
    "float8_e8m0fnu",
    "only on integers",
    "only none",
    "its output 'z' is not supported",
    "runtimes disagree",
    "SequenceConstruct",
    "supported from opset 9",
)


def test_every_case_passes_or_is_refused_as_documented(tmp_path):
    results = outcomes(tmp_path)
    unexplained = {
        name: reason
        for name, (_, verdict, reason) in results.items()
        if verdict == "failed" or (verdict == "refused" and not any(r in reason for r in REFUSALS))
    }
    assert not unexplained
    passing = {operator for operator, verdict, _ in results.values() if verdict == "passed"}
    assert passing == {operator for operator, _, _ in results.values()}

    if f"onnx {onnx.__version__}" not in PAGE:
        pytest.skip("the documented counts are for another release of onnx")
    counts = Counter(verdict for _, verdict, _ in results.values())
    assert f"| {len(results):,} | {counts['passed']:,} | {counts['refused']} | 0 |" in PAGE


def test_the_page_lists_exactly_the_supported_operators():
    section = PAGE.split("## Operators")[1].split("\n#")[0]
    rows = [line.split("|")[2] for line in section.splitlines() if line.startswith("|")][2:]
    supported = {name.rpartition(".")[2] for name in OPERATORS} | {"Constant", "ZipMap", *UNROLLED}
    assert set(re.findall(r"\w+", " ".join(rows))) == supported
