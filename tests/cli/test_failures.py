import os
import subprocess
import sys
from pathlib import Path

import pytest

CHECK = "check net.yaml --dtype float16"


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("init mpl", "unknown example"),
        ("formats float17", "unknown format"),
        ("analyze", "Missing argument"),
        ("analyze net.yaml --frobnicate", "No such option"),
        ("analyze absent.yaml", "absent.yaml: cannot read"),
        ("analyze net.yaml --dtype flaot16", "did you mean 'float16'"),
        ("analyze net.yaml --samples 0", "--samples"),
        ("analyze net.yaml --samples many", "--samples"),
        ("analyze net.yaml --seed -1", "--seed"),
        ("analyze net.yaml --dps 3", "--dps"),
        ("analyze net.yaml --reference exact", "--reference"),
        ("analyze net.yaml --set layers.x*=float32", "no layer matches"),
        ("analyze net.yaml --report out.pdf", "must end in"),
        ("analyze net.yaml --report absent/out.json", "folder does not exist"),
        ("analyze net.yaml --dtype float16 --dump out.npy", "must end in .npz"),
        ("analyze net.yaml --dtype float16 --dump absent/out.npz", "folder does not exist"),
        ("analyze net.yaml --dump out.npz", "one dtype"),
        ("compare net.yaml --min-digits nan", "--min-digits"),
        ("check net.yaml --min-digits 2", "no dtype"),
        ("check net.yaml --min-digits 2 --set fma=false", "no dtype"),
        (CHECK, "no budget"),
        *((f"{CHECK} --min-digits {x}", "--min-digits") for x in ("nan", "inf", "-1")),
        *(
            (f"{CHECK} --baseline b.json --max-drop {x}", "--max-drop")
            for x in ("nan", "inf", "-1")
        ),
        (f"{CHECK} --min-digits 2 --max-drop 1", "no --baseline"),
        (f"{CHECK} --baseline absent.json", "absent.json: cannot read"),
        (f"{CHECK} --baseline net.yaml", "not valid JSON"),
    ],
)
def test_bad_input_is_2_before_any_long_work(cli, study_raises, line, cause):
    study_raises(AssertionError("the long work began"))
    result = cli(line)
    assert (result.status, result.out) == (2, "")
    assert cause in result.err
    assert "Traceback" not in result.err
    assert [path.name for path in Path().iterdir()] == ["net.yaml"]


@pytest.mark.parametrize("budget", ["{}", "{layers: {}}", "{layers: {'x*': {min_digits: 1}}}"])
def test_a_budget_that_holds_nothing_is_2(cli, net, study_raises, budget):
    study_raises(AssertionError("the long work began"))
    net(f"budget: {budget}")
    assert cli(CHECK).status == 2


def test_a_report_never_overwrites_the_baseline(cli):
    Path("base.json").write_text("kept")
    result = cli(f"{CHECK} --baseline base.json --report ./base.json")
    assert (result.status, Path("base.json").read_text()) == (2, "kept")
    assert "is an input" in result.err


def test_a_message_cannot_drive_the_terminal(cli):
    assert "\\x1b[2J" in cli("analyze \x1b[2J.yaml").err


@pytest.mark.parametrize("error", [ZeroDivisionError(), EOFError(), BrokenPipeError(32, "pipe")])
def test_a_crash_is_3(cli, study_raises, error):
    study_raises(error)
    result = cli(f"{CHECK} --min-digits 1 --json")
    assert (result.status, result.out) == (3, "")
    assert "Traceback" in result.err
    assert "Please report it" in result.err


@pytest.mark.parametrize(
    ("error", "status", "message"),
    [(KeyboardInterrupt(), 130, "interrupted"), (MemoryError(), 2, "error: out of memory")],
)
def test_interrupts_and_memory_get_one_line(cli, study_raises, error, status, message):
    study_raises(error)
    result = cli("analyze net.yaml --report out.json")
    [line] = result.err.splitlines()
    assert (result.status, line[: len(message)]) == (status, message)
    assert not Path("out.json").exists()


@pytest.mark.parametrize(("line", "status"), [("formats", 0), (f"{CHECK} --min-digits 9", 1)])
def test_a_closed_pipe_is_quiet_and_keeps_the_status(net, line, status):
    reader, writer = os.pipe()
    os.close(reader)
    command = [sys.executable, "-m", "nnprec", *line.split()]
    result = subprocess.run(command, stdout=writer, stderr=subprocess.PIPE)
    os.close(writer)
    assert (result.returncode, result.stderr) == (status, b"")
