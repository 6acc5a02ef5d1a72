import gc
import json
import os
from dataclasses import dataclass

import pytest

from nnprec.cli import main

NETWORK = """\
input: {shape: 16, samples: 32}
layers:
  - {type: dense, name: fc1, units: 8, activation: tanh}
  - {type: dense, name: out, units: 3}
"""


def pytest_configure():
    """Each core has a worker, so libraries' own threads would only wait for each other."""
    if "PYTEST_XDIST_WORKER" in os.environ:
        os.environ.setdefault("OMP_NUM_THREADS", "1")
    gc.set_threshold(50_000)


@pytest.fixture(scope="module", autouse=True)
def imports_frozen():
    """PyTorch's million objects stay for good, and every full collection would walk them all."""
    gc.collect()
    gc.freeze()


@dataclass
class Result:
    status: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out, parse_constant=pytest.fail)


@pytest.fixture
def net(tmp_path, monkeypatch):
    """net.yaml, in the current folder. Calling this adds lines to it."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("COLUMNS", raising=False)
    monkeypatch.delenv("FORCE_COLOR", raising=False)

    def write(extra=""):
        (tmp_path / "net.yaml").write_text(NETWORK + extra, encoding="utf-8")

    write()
    return write


@pytest.fixture
def cli(net, capsys):
    def run(line):
        with pytest.raises(SystemExit) as ended:
            main(line.split())
        return Result(ended.value.code, *capsys.readouterr())

    return run


@pytest.fixture
def study_raises(monkeypatch):
    def patch(error):
        def study(*arguments, **options):
            raise error

        monkeypatch.setattr("nnprec.questions.analyze.analysis.checked_measurement", study)

    return patch
