from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest

from nnprec.report.presentable import JunitCase, JunitSuite, junit_xml


def names(path):
    return [(x.get("classname"), x.get("name")) for x in ElementTree.parse(path).iter("testcase")]


@pytest.mark.parametrize(
    ("line", "setting"),
    [
        ("check net.yaml --dtype float16 --min-digits 1", "--set accumulate=float16"),
        ("analyze net.yaml --dtype float16", "--set layers.fc1=float32"),
        ("verify net.yaml --dtype float16 --outputs y.npy", "--set compute=storage"),
        ("train train.yaml --dtype float16 --epochs 1", "--loss-scale 8"),
        ("plan net.yaml --min-digits 1", "--min-digits 6"),
    ],
)
def test_cases_keep_their_names_when_a_setting_changes(cli, line, setting):
    Path("train.yaml").write_text(cli("init train-stall").out)
    np.save("y.npy", np.zeros((32, 3)))
    assert cli(f"{line} --report before.xml").status < 2
    assert cli(f"{line} {setting} --report after.xml").status < 2
    assert names("before.xml") == names("after.xml") != []
    before, after = (ElementTree.parse(f"{x}.xml") for x in ("before", "after"))
    assert before.find(".//property").get("value") != after.find(".//property").get("value")
    for tag in ("testsuites", "testsuite", "testcase"):
        assert {float(element.get("time")) for element in after.iter(tag)} == {0}


def test_two_runs_of_one_dtype_stay_apart():
    suites = [JunitSuite(name, [JunitCase("fc")]) for name in ("float16", "int8", "float16")]
    cases = ElementTree.fromstring(junit_xml("", suites).encode()).iter("testcase")
    assert [case.get("classname") for case in cases] == ["float16", "int8", "float16 (2)"]
