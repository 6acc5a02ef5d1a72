from pathlib import Path

import pytest

from nnprec.errors import UserError
from nnprec.io.config import InputConfig
from nnprec.io.table import read_table
from tests.io.helpers import load, samples

SAVED = sorted((Path(__file__).parent / "csv").glob("*.csv"))
CLEAN = [[1.5, 2.25, -3.5], [4.5, 5.125, 6.5], [0.001, 1200.5, -0.75], [7.0, -8.5, 9.25]]


def table(folder, text, width=None, **keys):
    (folder / "x.csv").write_bytes(text.encode())
    return read_table(folder / "x.csv", InputConfig(**keys), width).tolist()


@pytest.mark.parametrize("shape", ["{shape: 3}", "{}"])
@pytest.mark.parametrize("path", SAVED, ids=lambda path: path.stem)
def test_a_table_reads_the_same_however_it_was_saved(tmp_path, path, shape):
    assert len(SAVED) == 12
    assert samples(load(tmp_path, f"input: {shape}\nlayers: [relu]", data=path)).tolist() == CLEAN


def test_a_row_fills_a_sample_of_any_shape(tmp_path):
    (tmp_path / "x.csv").write_text("1,2,3,4\n")
    job = load(tmp_path, "input: {shape: [2, 2], data: x.csv}\nlayers: [relu]")
    assert samples(job).tolist() == [[[1, 2], [3, 4]]]


@pytest.mark.parametrize(
    ("text", "keys"),
    [
        ("1.5,-2\r1200.5,4", {}),
        ("1.5,-2,\n1200.5,4,\n", {}),
        ("   1.5  -2\n1200.5   4 \n", {}),
        ("1,5\t-2\n1200,5\t4\n", {}),
        ("1.5|-2\n1200.5|4\n", {}),
        ('"1,5","-2"\n"1.200,5","4"\n', {}),
        ('a,b\n1.5,\N{MINUS SIGN}2\n"1,200.5",4\n', {}),
        ("1,5;-2\n1 200,5;4\n", {}),
        ("sep=;\na;b\n1.5;-2\n1200.5;4\n", {}),
        ("Run 7, exported 2024-01-02\nRate,100\n\na,b\nmm,kg\n1.5,-2\n1200.5,4\n", {}),
        ("a,b\n-,mm\n1.5,-2\n1200.5,4\n", {}),
        ("Run 3 of 4\na b\n1.5 -2\n1200.5 4\n", {}),
        ("my two samples\n1.5,-2\n1200.5,4\n", {}),
        ("# made in 2024, by hand, twice\n1.5,-2\n# a remark\n1200.5,4\n", {}),
        (",,\n,a,b\n,1.5,-2\n,1200.5,4\n", {}),
        ("0,1\n1.5,-2.0\n1200.5,4.0\n", {}),
        (",0,1\n0,1.5,-2\n1,1200.5,4\n", {}),
        ('"","a","b"\n"Mazda RX4",1.5,-2\n"Fiat 128",1200.5,4\n', {}),
        ("400,450\n1.5,-2\n1200.5,4\n", {"header": True}),
        ('a,Label,b\n1.5,"cat; big,\nold",-2\n1200.5,,4\n', {"exclude_columns": "label"}),
        ("a,b,note\n1.5,-2,\n1200.5,4,odd\n", {"exclude_columns": "note"}),
        ("0,1,y\n1.5,-2,1\n1200.5,4,0\n", {"exclude_columns": "y"}),
        ("# id a b y\n7 1.5 -2 1\n8 1200.5 4 0\n", {"exclude_columns": "id,y"}),
        ("1.5,-2,cat\n1200.5,4,dog\n", {"exclude_columns": "3"}),
    ],
)
def test_other_ways_to_save_a_table(tmp_path, text, keys):
    assert table(tmp_path, text, **keys) == [[1.5, -2], [1200.5, 4]]


@pytest.mark.parametrize(
    ("text", "keys", "expected"),
    [
        ("x\n1.5\n2\n", {}, [[1.5], [2]]),
        ("x\n1,5\n2,5\n", {"decimal": "comma"}, [[1.5], [2.5]]),
        ("1,234;2\n", {"decimal": "comma"}, [[1.234, 2]]),
        ("1,234;2\n", {"decimal": "point"}, [[1234, 2]]),
        ("1.234;2\n3;0,5\n", {}, [[1234, 2], [3, 0.5]]),
        ("0,1\n1,0\n", {}, [[0, 1], [1, 0]]),
        ("0,1,2\n3,4,5\n", {"header": False}, [[0, 1, 2], [3, 4, 5]]),
        ("a,b,c\n0,1,2\n3,4,5\n", {}, [[0, 1, 2], [3, 4, 5]]),
        ("a,b\n1,True\n2,FALSE\n", {}, [[1, 1], [2, 0]]),
    ],
)
def test_what_settles_a_doubt(tmp_path, text, keys, expected):
    assert table(tmp_path, text, **keys) == expected


@pytest.mark.parametrize(
    ("text", "keys", "message"),
    [
        ("a,b,y\n1,2,3\n", {"width": 2}, ": it has 3 columns (a, b, y), but a sample takes 2"),
        ("1,5\n2,5\n", {"width": 1}, "`input.decimal: comma`"),
        ("a,label\n1,2\n", {"exclude_columns": "lable"}, "did you mean 'label'?"),
        ("a,b\n1,cat\n", {}, ":2: column 'b' has 'cat', not a finite number (leave a column"),
        ("a,b\n1,2\n\n3,nan\n", {}, ":4: column 'b' has 'nan'"),
        ("a,b\n1,2\n3,1e999\n", {}, ":3: column 'b' has '1e999'"),
        ("a,b\n1,2\n,4\n", {}, ":3: column 'a' has no value"),
        ("a,b\n1,2\n3,4\n5\n", {}, ":4: column 'b' has no value"),
        ("a,b\n1,2\n3,4\n1,200,5\n", {}, ":4: this row has more cells"),
        ("a,b\n1,2\nTotal,2\n", {}, ":3: column 'a' has 'Total'"),
        ("1,x,3\n4,5,6\n7,8,9\n", {}, ":1: column '2' has 'x'"),
        ("1,,3\n4,5,6\n7,8,9\n", {}, ":1: column '2' has no value"),
        (",2,3\n4,5,6\n7,8,9\n", {}, ":1: column '1' has no value"),
        ("NA,NA\n1,2\n", {}, ":1: column '1' has 'NA'"),
        ("a,b,c\nx,2\n4,5,6\n7,8,9\n", {}, ":2: column 'a' has 'x'"),
        ("a,b\n1,2\n#DIV/0!,4\n", {}, ":3: column 'a' has '#DIV/0!'"),
        ("1.234;2\n", {}, ":1: '1.234' could have a decimal mark or a thousands separator"),
        ("1,5;2\n1.5;2\n", {}, ":2: column '1' has '1.5', with another decimal mark"),
        ("0,1,2\n3,4,5\n", {}, ":1: this row could be a sample"),
        ('1,2\n3,"4\n', {}, ":2: not valid CSV"),
        ("id,a\n1,2\nTotal,2\n", {"exclude_columns": "id"}, ":3: the last row is a total"),
        ("a,b\n", {}, "no rows of numbers"),
        ("", {}, "no rows of numbers"),
    ],
)
def test_what_is_wrong_or_ambiguous_is_refused(tmp_path, text, keys, message):
    with pytest.raises(UserError) as caught:
        table(tmp_path, text, **keys)
    assert message in str(caught.value)
