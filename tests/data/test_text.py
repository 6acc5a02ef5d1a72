"""Text for a language model, as people and their spreadsheets save it."""

import csv
import io
from contextlib import suppress

import pytest
from hypothesis import given
from hypothesis import strategies as st

from nnprec.data.text import read_lines
from nnprec.errors import UserError
from tests.config.test_fuzz import fuzz

LINES = ["The café has a cat, and a dog", 'She said "no"; he left', "plain"]


def read(folder, content, name="x.txt"):
    (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return read_lines(folder / name, "")


def sheet(rows, **dialect):
    csv.writer(text := io.StringIO(), **dialect).writerows(rows)
    return text.getvalue()


@pytest.mark.parametrize(
    ("name", "encoding", "dialect"),
    [
        ("x.CSV", "utf-8-sig", {}),
        ("x.csv", "utf-8", {"delimiter": ";"}),
        ("x.csv", "utf-8", {"quoting": csv.QUOTE_ALL}),
        ("x.txt", "utf-16", {"delimiter": "\t"}),
    ],
)
def test_a_column_of_cells(tmp_path, name, encoding, dialect):
    cells = [*LINES, "two\nlines"]
    content = sheet([[x] for x in [*cells, ""]], **dialect).encode(encoding)
    assert read(tmp_path, content, name) == cells


def test_prose_keeps_its_quotes(tmp_path):
    prose = ['"Hello."', '"No," she said.']
    assert read(tmp_path, "\n".join(prose)) == prose


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("x.csv", sheet(enumerate(LINES)), "several columns"),
        ("x.tsv", sheet(enumerate(LINES), delimiter="\t"), "several columns"),
        ("x.jsonl", '{"text": "a cat"}', "several columns or fields"),
        ("x.txt", "{\\rtf1\\ansi a cat\\par}", "rich text"),
        ("x.txt", LINES[0].encode("cp1252"), "save it as UTF-8"),
    ],
)
def test_what_would_be_misread_is_refused(tmp_path, name, content, cause):
    with pytest.raises(UserError, match=cause):
        read(tmp_path, content, name)


@fuzz
@given(
    st.text('ab ",;\t\r\n\0\ufeff', max_size=12).map(str.encode) | st.binary(max_size=8),
    st.sampled_from(["x.txt", "x.csv"]),
)
def test_any_bytes(tmp_path, content, name):
    with suppress(UserError):
        lines = read(tmp_path, content, name)
        assert all(line.strip() and "\r" not in line and line.encode() for line in lines)
