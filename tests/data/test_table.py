from pathlib import Path

import numpy as np
import pytest

from nnprec.config.input import InputConfig
from nnprec.data.table import read_table
from nnprec.errors import UserError
from nnprec.report.assumptions import in_words
from tests.loading import load, refusal, samples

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


MOTOR = "id,rpm,Volts,note,amps\n1,1500,24.5,cold,-2\n2,900,12,,0.5\n"


@pytest.mark.parametrize("columns", [["amps", "rpm", "volts"], "amps, rpm, Volts"])
def test_columns_are_read_by_name_and_in_order(tmp_path, columns):
    assert table(tmp_path, MOTOR, columns=columns) == [[-2, 1500, 24.5], [0.5, 900, 12]]


def test_columns_without_a_header_go_by_number(tmp_path):
    assert table(tmp_path, "5,cat,7\n8,dog,6\n", columns=["3", "1"]) == [[7, 5], [6, 8]]


@pytest.mark.parametrize(
    ("text", "keys", "message"),
    [
        (MOTOR, {"columns": ["rpm", "amp"]}, "no column is named 'amp' (did you mean 'amps'?)"),
        (MOTOR, {"columns": ["rpm", "RPM"]}, "names 'rpm' twice"),
        (MOTOR, {"columns": ["rpm", "id"], "exclude_columns": "id"}, "names 'id', which is"),
        (MOTOR, {"columns": ["amps", "note"]}, ":2: column 'note' has 'cold'"),
        (MOTOR, {"columns": ["amps", "id"], "width": 3}, "2 columns (amps, id), but a sample"),
        ("a,b,a\n1,2,3\n", {"columns": "a"}, "2 columns are named 'a'"),
    ],
)
def test_columns_that_cannot_be_read(tmp_path, text, keys, message):
    with pytest.raises(UserError) as caught:
        table(tmp_path, text, **keys)
    assert message in str(caught.value)


def test_only_a_table_has_columns(tmp_path):
    text = "input: {data: [[1, 2]], exclude_columns: [a]}\nlayers: [relu]"
    assert refusal(tmp_path, text) == "net.yaml:1: only a CSV file has columns to leave out"
    text = "input: {data: [[1, 2, 3]], columns: [b, a]}\nlayers: [relu]"
    assert "`columns` names 2 feature(s), but a sample has the shape [3]" in refusal(tmp_path, text)


@pytest.mark.parametrize(
    ("text", "keys", "sentence"),
    [
        (MOTOR, "columns: [amps, rpm]", "columns amps, rpm, in this order."),
        (MOTOR, "exclude_columns: note", "columns id, rpm, Volts, amps, in this order."),
        ("5,1\n2,7\n", "exclude_columns: 1", "column 2; the file has no header."),
    ],
)
def test_the_report_names_the_columns(tmp_path, text, keys, sentence):
    (tmp_path / "x.csv").write_text(text)
    job = load(tmp_path, f"input: {{data: x.csv, {keys}}}\nlayers: [relu]")
    said = ("Inputs were read from x.csv.", f"The inputs are the {sentence}")
    assert tuple(map(in_words, job.model.assumptions[-2:])) == said


def test_calibration_has_the_datas_columns(tmp_path):
    (tmp_path / "x.csv").write_text("a,b\n1,2\n")
    (tmp_path / "c.csv").write_text("b,a\n4,3\n")
    text = "input: {data: x.csv, calibration: c.csv%s}\nlayers: [relu]"
    assert "c.csv: input 1 is the column 'b' here, but 'a'" in refusal(tmp_path, text % "")
    calibration = load(tmp_path, text % ", columns: [a, b]").model.calibration
    assert calibration.read(0, 1)["input"].tolist() == [[3, 4]]


def as_text(rows, delimiter=","):
    return "".join(delimiter.join(f"{value:.12g}" for value in row) + "\n" for row in rows)


@pytest.mark.parametrize("rows", [3, 8, 300])
@pytest.mark.parametrize("size", [0.5, 30, 4e6], ids=str)
@pytest.mark.parametrize(
    "header",
    [
        [2019, 2020],
        [2024, 2023, 2022],
        [443, 482, 561, 655, 865, 1609],
        [450.5, 532.1, 632.8],
        np.linspace(400, 700, 32),
        np.geomspace(4000, 600, 20),
    ],
    ids=range(6),
)
def test_a_header_of_numbers_is_a_doubt(tmp_path, header, size, rows):
    values = np.random.default_rng(rows).uniform(size / 3, size, (rows, len(header))).round(4)
    text = as_text([header, *values])
    for form in (text, text.replace(",", ";").replace(".", ","), "Spectra\n\n" + text):
        with pytest.raises(UserError, match=r"could be a sample, or a header.*`input.header`"):
            table(tmp_path, form)
    assert table(tmp_path, text, header=True) == values.tolist()
    assert len(table(tmp_path, text, header=False)) == rows + 1


def headerless(random, rows, width):
    normal = random.normal(size=(rows, width))
    yield from (normal, np.exp(3 * normal), normal * 10.0 ** np.arange(width))
    yield random.integers(0, 256, (rows, width))
    for table in (normal, np.exp(normal), np.arange(1, rows * width + 1).reshape(rows, width)):
        yield from (np.sort(table, 0), np.sort(table, 0)[::-1], table[table[:, 0].argsort()])
    yield np.outer(10.0 ** np.arange(rows), np.arange(2, width + 2))
    yield np.outer(np.arange(1, rows + 1), np.arange(1, width + 1))
    for outlier in (np.eye(1, width)[0] * 5000 + 1, np.full(width, 1000)):
        yield np.vstack([normal[0] * outlier, normal[1:]])
    yield np.vstack([np.full(width, 9999), normal[1:]])


@pytest.mark.parametrize("width", [1, 2, 3, 4, 16])
@pytest.mark.parametrize("rows", [3, 6, 50])
def test_sorted_rows_and_outliers_are_samples(tmp_path, rows, width):
    for values in headerless(np.random.default_rng([rows, width]), rows, width):
        np.testing.assert_allclose(table(tmp_path, as_text(values)), values, rtol=1e-9)


def test_a_runtimes_first_row_is_never_doubted(tmp_path):
    (path := tmp_path / "y.csv").write_text("2019,2020\n0.5,0.25\n0.75,0.5\n")
    assert len(read_table(path, InputConfig(), finite=False)) == 3


@pytest.mark.parametrize(
    ("name", "encoding"),
    [
        *((name, "cp1252") for name in ("Temperatur °C", "Größe", "Länge µm", "année")),
        ("Prędkość", "cp1250"),
        ("температура", "cp1251"),
        ("回転数", "cp932"),
        *(("°C", encoding) for encoding in ("utf-8", "utf-8-sig", "utf-16", "utf-16-le")),
    ],
)
def test_a_name_above_many_numbers_keeps_its_letters(tmp_path, name, encoding):
    (tmp_path / "x.csv").write_text(f"rpm;{name}\n" + "1,5;2\n4,25;5\n" * 50, encoding)
    job = load(tmp_path, f"input: {{data: x.csv, columns: [{name}]}}\nlayers: [relu]")
    assert samples(job).tolist() == [[2], [5]] * 50


def test_a_letter_far_down_a_plain_file_is_read(tmp_path):
    text = "x,note\n" + f"1,{'ok' * 50}\n" * 3000 + "2,café\n"
    (tmp_path / "x.csv").write_text(text, "utf-8")
    assert samples(load(tmp_path, "input: {data: x.csv, columns: x}\nlayers: [relu]"))[-1] == 2
