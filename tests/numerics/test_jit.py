"""Each run is a new process that calls one small kernel, with a cache folder of the test's own."""

import os
import subprocess
import sys

import pytest

SCRIPT = """\
import sys
from nnprec.numerics import jit

exec(sys.argv[1])
WIDTH = jit.VECTOR_BYTES


@jit.kernel
def scaled(x):
    return WIDTH * x


print(scaled(2) / WIDTH, scaled(0.25) / WIDTH, sum(scaled.stats.cache_hits.values()))
"""
COMPILED, LOADED = "2.0 0.25 0", "2.0 0.25 2"


@pytest.fixture
def run(tmp_path, pytestconfig):
    (script := tmp_path / "script.py").write_text(SCRIPT)
    environment = {
        **os.environ,
        "PYTHONPATH": str(pytestconfig.rootpath),
        "NUMBA_CACHE_DIR": str(tmp_path / "cache"),
        "NUMBA_CPU_NAME": "generic",
    }

    def run(setup=""):
        command = [sys.executable, "-B", script, setup]
        result = subprocess.run(command, env=environment, capture_output=True, text=True)
        assert (result.returncode, result.stderr) == (0, "")
        return result.stdout.strip()

    return run


def zero_the_middle(content):
    third = len(content) // 3
    return content[:third] + bytes(third) + content[2 * third :]


@pytest.mark.parametrize(
    ("files", "damage"),
    [
        ("*.nb?", lambda content: b""),
        ("*.nbi", lambda content: content[: len(content) // 2]),
        ("*.nbc", lambda content: content[: len(content) // 2]),
        ("*.nbc", zero_the_middle),
    ],
    ids=["emptied", "index cut", "code cut", "code zeroed"],
)
def test_a_damaged_cache_mends_itself(run, tmp_path, files, damage):
    assert run() == COMPILED
    for file in tmp_path.rglob(files):
        file.write_bytes(damage(file.read_bytes()))
    assert [run(), run()] == [COMPILED, LOADED]


def test_code_for_other_types_is_never_run(run, tmp_path):
    """As two processes leave it, when they take the same file names at once."""
    run()
    first, second = tmp_path.rglob("*.nbc")
    contents = first.read_bytes(), second.read_bytes()
    second.write_bytes(contents[0])
    first.write_bytes(contents[1])
    assert run() == COMPILED


def test_a_full_disk_costs_only_time(run):
    pytest.importorskip("resource")
    full = "from resource import *; setrlimit(RLIMIT_FSIZE, ({0}, {0}))".format
    # First not even the index fits, and then only the index.
    assert [run(full(0)), run(full(2000)), run(), run()] == [COMPILED] * 3 + [LOADED]


def test_hosts_with_different_vectors_can_share_a_cache(run):
    hosts = ["jit.VECTOR_BYTES = 32", "jit.VECTOR_BYTES = 64"]
    assert [*map(run, hosts * 2)] == [COMPILED, COMPILED, LOADED, LOADED]
