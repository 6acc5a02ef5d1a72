"""Test cases as JUnit XML, which CI services show beside a project's own tests."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from nnprec.report.document import visible


@dataclass(frozen=True)
class Case:
    name: str
    failures: Sequence[str]
    output: str = ""


def render(name: str, suites: Mapping[str, Sequence[Case]]) -> str:
    from xml.etree.ElementTree import Element, SubElement, indent, tostring

    everything = [case for cases in suites.values() for case in cases]
    root = Element("testsuites", _totals(name, everything))
    for label, cases in suites.items():
        suite = SubElement(root, "testsuite", _totals(label, cases))
        for case in cases:
            test = SubElement(suite, "testcase", classname=visible(label), name=visible(case.name))
            if failures := [*map(visible, case.failures)]:
                SubElement(test, "failure", message=failures[0]).text = "\n".join(failures)
            if case.output:
                SubElement(test, "system-out").text = visible(case.output)
    indent(root)
    return f'<?xml version="1.0" encoding="utf-8"?>\n{tostring(root, "unicode")}\n'


def _totals(name: str, cases: Sequence[Case]) -> dict[str, str]:
    failures = sum(bool(case.failures) for case in cases)
    return {
        "name": visible(name),
        "tests": f"{len(cases)}",
        "failures": f"{failures}",
        "errors": "0",
    }
