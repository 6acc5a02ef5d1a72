"""What becomes of the `--report` files when a run gives no answer."""

from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest

CHECK = "check net.yaml --dtype float16 --min-digits 1"
FILES = [Path(f"r.{ending}") for ending in ("json", "md", "csv", "html", "xml")]
REPORTS = " ".join(f"--report {file}" for file in FILES)


def junit_error():
    root = ElementTree.parse("r.xml").getroot()
    assert (root.get("tests"), root.get("errors")) == ("1", "1")
    return root.find("testsuite/testcase/error")


@pytest.mark.parametrize(
    "line",
    [
        CHECK,
        "verify net.yaml --dtype float16 --outputs y.npy",
        "train train.yaml --dtype float16 --epochs 1",
    ],
)
def test_bad_input_leaves_no_earlier_answer(cli, line):
    Path("train.yaml").write_text(cli("init train-stall").out)
    np.save("y.npy", np.zeros((32, 3)))
    cli(f"{line} {REPORTS}")
    assert all(file.exists() for file in FILES)
    assert cli(f"{line} {REPORTS} --data absent.npy").status == 2
    assert [file.name for file in FILES if file.exists()] == ["r.xml"]
    assert "absent.npy: cannot read" in junit_error().get("message")


@pytest.mark.parametrize("mistake", ["--samples many", "--frobnicate", "--seed", "extra"])
def test_so_does_a_line_that_does_not_parse(cli, mistake):
    assert cli(f"{CHECK} --report r.json --report r.xml").status == 0
    assert cli(f"{CHECK} --report r.json --report=r.xml {mistake}").status == 2
    assert not Path("r.json").exists()
    assert mistake.split()[0] in junit_error().get("message")


def test_so_does_a_crash_but_not_an_interrupt(cli, study_raises):
    line = f"{CHECK} --report r.json --report r.xml"
    cli(line)
    study_raises(KeyboardInterrupt())
    assert (cli(line).status, Path("r.json").exists()) == (130, True)
    study_raises(ZeroDivisionError())
    assert (cli(line).status, Path("r.json").exists()) == (3, False)
    assert "Traceback" in junit_error().text


def test_junit_gives_the_latest_cause(cli):
    for name in ("first.yaml", "second.yaml"):
        cli(f"analyze {name} --report r.xml")
        assert name in junit_error().get("message")


def test_a_report_of_this_run_stays(cli, monkeypatch):
    def show(*_):
        raise MemoryError

    cli(f"{CHECK} --report r.json")
    monkeypatch.setattr("nnprec.cli.output.show_document", show)
    assert (cli(f"{CHECK} --report r.json").status, Path("r.json").exists()) == (2, True)


def test_other_files_are_left_alone(cli):
    texts = [
        '{"schema": 1, "name": "mine"}',
        "## Precision of our scales\n\nNotes.\n",
        "dtype,layer,size\nfloat16,fc,3\n",
        "<!doctype html><title>Precision of our scales</title>",
        '<?xml version="1.0"?>\n<testsuites name="pytest tests"/>',
    ]
    for file, text in zip(FILES, texts, strict=True):
        file.write_text(text)
    assert cli(f"analyze absent.yaml {REPORTS} --report net.yaml").status == 2
    assert [file.read_text() for file in FILES] == texts
    assert Path("net.yaml").exists()


@pytest.mark.parametrize(
    "option",
    ["--baseline r.json", "--baseline=./r.json", "--baseline link.json", "--basline r.json"],
)
def test_a_baseline_is_left_alone(cli, option):
    cli(f"{CHECK} --report r.json")
    Path("link.json").symlink_to("r.json")
    before = Path("r.json").read_bytes()
    assert cli(f"{CHECK} {option} --report r.json --seed -1").status == 2
    assert Path("r.json").read_bytes() == before


def test_the_data_of_a_yaml_file_are_left_alone(cli):
    cli(f"{CHECK} --report r.csv")
    Path("other.yaml").write_text("input: {data: r.csv}\nlayers: [{type: dense, units: 1}]")
    assert (cli("analyze other.yaml --report r.csv").status, Path("r.csv").exists()) == (2, True)
