"""The whole default command beside merely importing PyTorch."""

import compileall
import os
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from tempfile import TemporaryDirectory, mkdtemp

import nnprec
from benchmarks.timing import Row, fastest
from nnprec.examples import example_text


def _python(*arguments: str, **environment: str) -> bytes:
    return subprocess.check_output([sys.executable, *arguments], env=os.environ | environment)


def rows() -> Iterator[Row]:
    compileall.compile_dir(Path(nnprec.__file__).parent, quiet=1)  # as pip has done for PyTorch
    with TemporaryDirectory() as folder:
        path = Path(folder, "net.yaml")
        path.write_text(example_text(None))
        command = ("-m", "nnprec", "analyze", str(path))
        peer, _ = fastest(lambda: _python("-c", "import torch"))
        warm, report = fastest(lambda: _python(*command))
        cold, same = fastest(lambda: _python(*command, NUMBA_CACHE_DIR=mkdtemp(dir=folder)), 3)
    assert report == same
    yield Row("analyze on the default example", warm, "import torch", peer, 1 / 0.75)
    yield Row("The same, with an empty compile cache", cold, "import torch", peer, 1 / 5)
