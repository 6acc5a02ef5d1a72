import os
import subprocess
import sys
from contextlib import redirect_stderr
from io import StringIO
from threading import Event
from types import SimpleNamespace

import pytest

from nnprec.cli import output

HEAVY = {"numba", "onnx", "numpy", "pydantic", "matplotlib", "mpmath"}


def imported(*arguments):
    command = [sys.executable, "-X", "importtime", *arguments]
    log = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    return {line.rpartition("|")[2].strip() for line in log.splitlines()}


@pytest.mark.parametrize("line", ["--help", "--version"])
def test_help_imports_nothing_heavy(line):
    modules = imported("-m", "nnprec", line)
    assert "typer" in modules
    assert not modules & HEAVY


@pytest.mark.parametrize("line", ["analyze --help", "init", "formats"])
def test_quick_commands_import_nothing_heavy(line):
    modules = imported("-m", "nnprec", *line.split())
    assert "nnprec.config" not in modules
    assert modules & HEAVY <= {"pydantic"}  # typer itself parses any command's options with it


def test_importing_the_package_imports_nothing_heavy():
    assert not imported("-c", "import nnprec") & {*HEAVY, "typer", "rich"}


def test_analyze_imports_only_what_it_needs_and_suits_a_legacy_code_page(net):
    command = [sys.executable, "-X", "importtime", "-m", "nnprec", "analyze", "net.yaml"]
    command += ["--dtype", "float16,float32,float64"]
    environment = {**os.environ, "PYTHONIOENCODING": "cp1252"}
    result = subprocess.run(command, capture_output=True, env=environment, check=True)
    assert result.stdout.isascii()
    assert b"#" in result.stdout
    modules = {line.rpartition("|")[2].strip() for line in result.stderr.decode().splitlines()}
    assert "numba" in modules
    assert not modules & {"ml_dtypes", "onnx", "distributed", "psutil"}
    assert not modules & {"matplotlib", "jinja2", "clevercsv"}


def test_colour_only_where_it_is_wanted(cli, monkeypatch):
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.delenv("NO_COLOR", raising=False)
    line = "check net.yaml --dtype float16 --min-digits 9"
    assert "\x1b[1;31mFailed" in cli(line).out
    monkeypatch.setenv("NO_COLOR", "1")
    assert "\x1b" not in cli(line).out


class Stream:
    def __init__(self, terminal):
        self.text, self.half_done = "", Event()
        self.isatty = lambda: terminal

    def write(self, text):
        self.text += text
        if "simulating: 50%" in text:
            self.half_done.set()

    def flush(self):
        pass


@pytest.mark.parametrize("terminal", [True, False])
def test_progress_shows_only_for_long_work(monkeypatch, terminal):
    monkeypatch.setattr(sys, "stderr", stream := Stream(terminal))
    monkeypatch.setattr(output, "DELAY", 60)
    with output.progress() as update:
        update("simulating", 1, 2)
    assert stream.text == ""

    monkeypatch.setattr(output, "DELAY", 0.001)
    monkeypatch.setattr(output, "LOG_PERIOD", 0.001)
    with output.progress() as update:
        update("simulating", 1, 2)
        assert stream.half_done.wait(60)
    assert stream.text.endswith(" \r" if terminal else "s)\n")
    assert ("\r" in stream.text) == terminal


def test_progress_goes_on_while_a_model_is_silenced(monkeypatch):
    monkeypatch.setattr(sys, "stderr", stream := Stream(False))
    monkeypatch.setattr(output, "LOG_PERIOD", 0.001)
    with output.progress() as update, redirect_stderr(StringIO()):
        update("simulating", 1, 2)
        assert stream.half_done.wait(60)


def test_progress_says_how_long_a_stage_should_still_take(monkeypatch):
    monkeypatch.setattr(sys, "stderr", stream := Stream(False))
    monkeypatch.setattr(output, "LOG_PERIOD", 0.001)
    clock = SimpleNamespace(now=0, monotonic=lambda: clock.now)
    monkeypatch.setattr(output, "time", clock)
    with output.progress() as update:
        for clock.now, *state in [
            (0, "loading", 0, 1),
            (99, "simulating", 0, 2),
            (399, "simulating", 1, 2),
        ]:
            update(*state)
        assert stream.half_done.wait(60)
    assert "simulating: 50%, about 5 min left (399 s)" in stream.text


def test_the_api_checks_its_input_before_numba_or_pytorch_load():
    code = "import nnprec, sys; nnprec.analyze; print({'numba', 'torch'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"
