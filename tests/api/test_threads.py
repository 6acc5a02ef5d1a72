"""The API inside a host program that has threads of its own."""

from concurrent.futures import ThreadPoolExecutor
from threading import Event

import matplotlib
import pytest
from threadpoolctl import threadpool_info, threadpool_limits

import nnprec
from nnprec.engine.executor import Executor


def blas_threads():
    return {x["num_threads"] for x in threadpool_info() if x["user_api"] == "blas"}


def test_overlapping_calls_give_blas_its_threads_back(net):
    first_in, second_in, first_out = Event(), Event(), Event()
    seen = []

    def call(arrived, leave):
        def progress(*_):
            arrived.set()
            assert leave.wait(60)
            seen.append(blas_threads())

        nnprec.analyze("net.yaml", dtype="float32", progress=progress)

    nnprec.analyze("net.yaml", dtype="float32")
    if not blas_threads():
        pytest.skip("this BLAS has no setting for its threads")
    with threadpool_limits(2, "blas"):
        nnprec.analyze("net.yaml", dtype="float32")
        assert blas_threads() == {2}
        with ThreadPoolExecutor(2) as pool:  # the first call in is the first out
            first = pool.submit(call, first_in, second_in)
            assert first_in.wait(60)
            second = pool.submit(call, second_in, first_out)
            first.result()
            first_out.set()
            second.result()
        assert blas_threads() == {2}
    assert seen and all(threads == {1} for threads in seen)


def test_pages_drawn_at_once_are_the_same(net):
    report = nnprec.analyze("net.yaml", dtype="float16")
    alone, style = report.to_html(), matplotlib.rcParams["font.size"]
    with ThreadPoolExecutor(3) as pool:
        assert set(pool.map(lambda _: report.to_html(), range(3))) == {alone}
    assert matplotlib.rcParams["font.size"] == style


def test_an_interrupt_does_not_wait_for_running_batches(monkeypatch):
    monkeypatch.setenv("NNPREC_THREADS", "2")
    started, released, finished = Event(), Event(), Event()

    def work(batch):
        if batch.evaluations.start == 0:
            assert started.wait(60)
            raise KeyboardInterrupt
        started.set()
        released.wait(20)
        finished.set()

    with pytest.raises(KeyboardInterrupt):
        list(Executor().map(work, None, None, [range(1), range(1, 2)], ""))
    assert not finished.is_set()
    released.set()
