"""Test cases as JUnit XML, which CI services show beside a project's own tests."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from nnprec.report.document import visible

# Some services require a time. Layers are not timed apart, and reports are reproducible: it is 0.
_TIME = "0.000"


@dataclass(frozen=True)
class JunitCase:
    name: str
    failures: Sequence[str] = ()
    output: str = ""
    errors: Sequence[str] = ()  # why it could not be judged


@dataclass(frozen=True)
class JunitSuite:
    """`settings` stay out of the name, because a CI service keeps a case's history by name."""

    name: str
    cases: Sequence[JunitCase]
    settings: str = ""


def render(title: str, suites: Sequence[JunitSuite]) -> str:
    from xml.etree.ElementTree import Element, SubElement, indent, tostring

    root = Element("testsuites", _totals(title, [case for x in suites for case in x.cases]))
    for name, suite in zip(_distinct_names(suites), suites, strict=True):
        parent = SubElement(root, "testsuite", _totals(name, suite.cases))
        if suite.settings:
            properties = SubElement(parent, "properties")
            SubElement(properties, "property", name="precision", value=visible(suite.settings))
        for case in suite.cases:
            names = {"classname": visible(name), "name": visible(case.name)}
            test = SubElement(parent, "testcase", names, time=_TIME)
            for tag, messages in (("failure", case.failures), ("error", case.errors)):
                if lines := [*map(visible, messages)]:
                    SubElement(test, tag, message=lines[0]).text = "\n".join(lines)
            if case.output:
                SubElement(test, "system-out").text = visible(case.output)
    indent(root)
    return f'<?xml version="1.0" encoding="utf-8"?>\n{tostring(root, "unicode")}\n'


def _distinct_names(suites: Sequence[JunitSuite]) -> list[str]:
    """A second run of float16 is `float16 (2)`."""
    seen: Counter[str] = Counter()
    names = []
    for suite in suites:
        seen[suite.name] += 1
        names.append(suite.name + f" ({seen[suite.name]})" * (seen[suite.name] > 1))
    return names


def _totals(name: str, cases: Sequence[JunitCase]) -> dict[str, str]:
    return {
        "name": visible(name),
        "tests": f"{len(cases)}",
        "failures": f"{sum(bool(case.failures) for case in cases)}",
        "errors": f"{sum(bool(case.errors) for case in cases)}",
        "time": _TIME,
    }
