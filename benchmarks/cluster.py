"""Two one-thread Dask workers against one, on a job of about a minute."""

from collections.abc import Iterator
from pathlib import Path
from tempfile import TemporaryDirectory

from distributed import LocalCluster

import nnprec
from benchmarks.timing import Row, fastest
from tests.networks import mlp, write

SAMPLES = 60_000


def timed(path, workers):
    options = {"host": "127.0.0.1", "dashboard_address": None, "threads_per_worker": 1}
    with LocalCluster(n_workers=workers, **options) as cluster:

        def check(samples):
            address = cluster.scheduler_address
            return nnprec.check(
                path, dtype="bfloat16", min_digits=2, samples=samples, scheduler=address
            )

        check(SAMPLES // 50)  # so that the workers have loaded their kernels
        return fastest(lambda: check(SAMPLES), 1)


def rows() -> Iterator[Row]:
    with TemporaryDirectory() as folder:
        path = write(Path(folder), mlp(2048, 2048, 1024), shape=1024)
        (two, report), (one, same) = (timed(path, workers) for workers in (2, 1))
    assert report == same
    yield Row(f"check on two workers, {SAMPLES:,} samples", two, "one worker", one, 1.7)
