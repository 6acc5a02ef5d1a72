import json
import os
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

CHECK = "check net.yaml --dtype float16"
posix_only = pytest.mark.skipif(os.name != "posix", reason="needs a POSIX shell and signals")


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


@posix_only
@pytest.mark.parametrize(
    ("line", "closed", "status"),
    [
        ("init", ">&-", 0),
        ("--version", ">&-", 0),
        (f"{CHECK} --min-digits 9 --report r.json", ">&- 2>&-", 1),
        (f"{CHECK} --min-digits 1 --report r.json --json", "<&- >&-", 0),
        (CHECK, "2>&-", 2),
    ],
)
def test_a_closed_stream_keeps_the_status_and_the_reports(net, line, closed, status):
    command = f"{shlex.quote(sys.executable)} -m nnprec {line} {closed}"
    result = subprocess.run(command, shell=True, capture_output=True)
    assert (result.returncode, result.stdout, result.stderr) == (status, b"", b"")
    if "--report" in line:
        assert json.loads(Path("r.json").read_text())["passed"] == (status == 0)


def signalled(line, function, name, then):
    """The command, in a process that signals itself when `function` is called."""
    script = f"""
import os, signal, sys, time, {function.partition(":")[0]} as module
from nnprec.cli import main

def signalling(*_):
    os.kill(os.getpid(), signal.{name})
    {then}

signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job inherits "ignore"
signal.signal(signal.SIGHUP, signal.SIG_DFL)
module.{function.partition(":")[2]} = signalling
main(sys.argv[1:])
"""
    command = [sys.executable, "-c", script, *line.split()]
    return subprocess.run(command, capture_output=True, text=True, timeout=120)


@posix_only
def test_ctrl_c_does_not_wait_for_mpmath(net):
    product = "nnprec.numerics.multiprecision:Multiprecision._dot"
    result = signalled("analyze net.yaml --reference mpmath", product, "SIGINT", "time.sleep(600)")
    assert (result.returncode, result.stderr) == (130, "interrupted\n")


@posix_only
@pytest.mark.parametrize(("name", "status"), [("SIGTERM", -15), ("SIGHUP", -1), ("SIGINT", 130)])
def test_a_signal_in_mid_write_leaves_no_partial_file(net, name, status):
    line = f"{CHECK} --min-digits 1 --report r.json"
    assert signalled(line, "os:fsync", name, "time.sleep(0.1)").returncode == status
    assert sorted(path.name for path in Path().iterdir()) == ["net.yaml", "r.json"]
    assert json.loads(Path("r.json").read_text())["passed"]


@pytest.mark.parametrize("lazily", [False, True])
def test_a_package_that_cannot_be_imported_is_no_fault_of_ours(cli, tmp_path, monkeypatch, lazily):
    (tmp_path / "misfit").mkdir()
    (tmp_path / "misfit" / "__init__.py").write_text("raise RuntimeError('no such operator')")
    monkeypatch.syspath_prepend(tmp_path)

    def study(*arguments, **options):
        try:
            __import__("misfit")
        except RuntimeError as error:
            if lazily:
                raise ModuleNotFoundError("could not import a class") from error
            raise

    monkeypatch.setattr("nnprec.questions.analyze.analysis.checked_measurement", study)
    result = cli("analyze net.yaml")
    assert (result.status, result.err.count("\n")) == (2, 1)
    assert "the package misfit cannot be imported: RuntimeError: no such operator" in result.err
