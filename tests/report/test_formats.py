"""Users' text stays text in every format. Each is read back by a parser that is not ours."""

import base64
import csv
import io
import json
import math
import re
from dataclasses import replace
from html.parser import HTMLParser
from xml.etree import ElementTree

import pytest
from markdown_it import MarkdownIt

from nnprec.errors import UserError
from tests.report.samples import (
    AWKWARD_NAMES,
    CONTROL_NAMES,
    analysis,
    every_kind,
    large,
    layer,
    run,
    small,
)

SPELT = ["esc\\x1b[2J", "two\\nlines", "\\tnul\\x00", "flip\\u202e", "half\\ud800"]
NAMES = {name: name for name in AWKWARD_NAMES} | dict(zip(CONTROL_NAMES, SPELT, strict=True))
every_name = pytest.mark.parametrize(("name", "shown"), NAMES.items(), ids=map(ascii, NAMES))


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.cells, self.links, self.in_cell = set(), [], [], False
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.links += [value for key, value in attributes if key in ("src", "href")]
        if tag == "td":
            self.in_cell = True
            self.cells.append("")

    def handle_endtag(self, tag):
        self.in_cell &= tag != "td"

    def handle_data(self, data):
        if self.in_cell:
            self.cells[-1] += data


@every_name
def test_terminal(name, shown):
    for report in every_kind(name):
        text = report.to_text()
        assert f" {shown}" in text
        assert text.replace("\n", "").isprintable()


@every_name
def test_json(name, shown):
    for report in every_kind(name):
        assert json.loads(report.to_json().encode("ascii"))["runs"][0]["output"]["name"] == name


@every_name
def test_markdown(name, shown):
    ours = {"h2", "h3", "p", "strong", "ul", "li", "pre", "code"}
    for report in every_kind(name):
        page = Page(MarkdownIt().enable(["table", "strikethrough"]).render(report.to_markdown()))
        assert shown in page.cells
        assert page.tags <= ours | {"table", "thead", "tbody", "tr", "th", "td"}


def test_markdown_has_no_emoji_mention_or_link():
    for name in ("a:100:b", "@team", "https://example.com/x"):
        assert f"| `{name}` |" in every_kind(name)[0].to_markdown()


@every_name
def test_csv(name, shown):
    for report in every_kind(name):
        rows = list(csv.DictReader(io.StringIO(report.to_csv())))
        assert len(rows) == 4
        assert rows[1]["layer"] == (f"'{shown}" if shown[0] in "=@" else shown)
        assert not any(cell.startswith(("=", "+", "@", "\t")) for r in rows for cell in r.values())


def test_csv_keeps_a_negative_number_a_number():
    [row] = csv.DictReader(
        io.StringIO(analysis(run([layer("-x", added_lost_digits=-0.25)])).to_csv())
    )
    assert (row["layer"], row["added_lost_digits"]) == ("'-x", "-0.25")


@every_name
def test_junit(name, shown):
    for report in every_kind(name):
        root = ElementTree.fromstring(report.to_junit().encode())
        failed = root.findall("testsuite/testcase[failure]")
        assert [(case.get("classname"), case.get("name")) for case in failed] == [
            ("float16", shown)
        ]
        assert (root.get("tests"), root.get("failures")) == ("4", "1")


def pictures(page):
    prefix = "data:image/svg+xml;base64,"
    assert all(link.startswith(prefix) for link in page.links)
    return [ElementTree.fromstring(base64.b64decode(x.removeprefix(prefix))) for x in page.links]


@pytest.mark.filterwarnings("error")
def test_html():
    [report, *_] = every_kind("</title><script>\x00")
    report.runs[:] = [run([layer(name, share=1 / len(NAMES)) for name in NAMES])]
    page = Page(report.to_html())
    assert "script" not in page.tags
    assert set(NAMES.values()) <= set(page.cells)
    assert len(pictures(page)) == 3
    for picture in pictures(page):
        assert set(NAMES.values()) <= set(picture.itertext())


def test_html_of_600_layers_has_them_all_and_few_labels():
    page = Page(analysis(large()).to_html())
    assert {f"node_{index}" for index in range(600)} <= set(page.cells)
    assert all(len(picture.findall(".//{*}text")) < 50 for picture in pictures(page))


def test_a_large_models_axis_is_labelled_by_block():
    digits, *_ = pictures(Page(analysis(large()).to_html()))
    assert {f"encoder.layer.{block}" for block in range(12)} <= set(digits.itertext())


def test_a_phone_gets_narrow_pictures_and_keeps_the_measured_column():
    html = analysis(small()).to_html()
    narrow = [base64.b64decode(x) for x in re.findall(r'srcset="[^,]+,([^"]+)', html)]
    widths = [float(ElementTree.fromstring(svg).get("width").removesuffix("pt")) for svg in narrow]
    assert len(widths) == 3
    assert max(widths) * 96 / 72 <= 360  # in CSS pixels, so that its text keeps its size
    titles = re.findall(r'<th class="(?:name|text|number)">([^<]+)', html.partition("<details")[0])
    assert titles == ["layer", "predicted", "measured", "lost", "share"]


def test_json_is_strict():
    report = analysis(run([layer("fc", noise_gain=math.inf)]))
    data = json.loads(report.to_json(), parse_constant=pytest.fail)
    assert data["runs"][0]["layers"][0]["noise_gain"] is None
    assert data == report.to_dict()


def test_only_check_has_a_verdict():
    assert ["passed" in report.to_dict() for report in every_kind("x")] == [False, False, True]
    assert ["violations" in r.to_dict() for r in every_kind("x")] == [False, False, True]


def test_the_ending_picks_the_format(tmp_path):
    report = analysis(small())
    report.save(tmp_path / "report.MD")
    assert (tmp_path / "report.MD").read_text() == report.to_markdown()
    with pytest.raises(UserError, match=r"must end in \.json"):
        report.save(tmp_path / "report.txt")


def test_html_names_the_missing_extra(tmp_path, monkeypatch):
    monkeypatch.setattr("nnprec.errors.find_spec", lambda name: None)
    with pytest.raises(UserError, match=r"\.\[plot\]"):
        analysis(small()).save(tmp_path / "report.html")


def test_json_keeps_a_glob_that_is_not_utf8():
    rules = {"[!\udcff]*": small().precision}
    report = analysis(replace(small(), layer_precision=rules))
    assert json.loads(report.to_json())["runs"][0]["layer_precision"] == rules
