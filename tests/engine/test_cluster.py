import os
import signal
import socket

import pytest
from distributed import Client, LocalCluster

import nnprec
from nnprec.engine import cluster
from tests.frontends.onnx.building import normal
from tests.networks import SUITE, mlp, write


def local(**options):
    return LocalCluster(host="127.0.0.1", dashboard_address=None, threads_per_worker=1, **options)


@pytest.fixture(scope="module")
def client():
    with local(n_workers=2) as started, Client(started, set_as_default=False) as client:
        yield client


@pytest.fixture
def network(tmp_path):
    """The stored inputs and weights lie where no worker is told to look."""
    weights = {"a.weight": normal(96, 64) / 8, "a.bias": normal(96)}
    layers = [{"type": "dense", "name": "a", "units": 96, "activation": "gelu"}]
    return write(tmp_path, layers, data=normal(6000, 64), weights=weights)


def plugins(dask_worker):
    return [name for name in dask_worker.plugins if name.startswith("nnprec")]


def test_threads_and_workers_give_the_same_report(client, tmp_path, monkeypatch):
    path = write(tmp_path, **SUITE["attention"]())
    options = {"dtype": "bfloat16,int8,float64", "set": "rounding=stochastic", "samples": 1500}
    remote = nnprec.compare(path, scheduler=client.scheduler.address, **options).to_json()
    for threads in ("1", "8"):
        monkeypatch.setenv("NNPREC_THREADS", threads)
        assert nnprec.compare(path, **options).to_json() == remote


def test_workers_tell_the_arithmetic_from_the_noise(client, tmp_path):
    """The arithmetic alone is measured on inputs that already have their noise."""
    path = write(tmp_path, mlp(16, 16, 4), shape=16, input={"noise": {"std": 0.1}})
    options = {"dtype": "q2.10", "samples": 64}
    remote = nnprec.analyze(path, scheduler=client, **options)
    assert remote.to_json() == nnprec.analyze(path, **options).to_json()


def test_a_plan_sends_its_weights_once_and_leaves_nothing(client, network, monkeypatch):
    sent, register = [], Client.register_plugin

    def counting(self, plugin, **options):
        sent.append(type(plugin))
        return register(self, plugin, **options)

    monkeypatch.setattr(Client, "register_plugin", counting)
    remote = nnprec.plan(network, min_digits=3.5, scheduler=client)
    assert remote.to_json() == nnprec.plan(network, min_digits=3.5).to_json()
    assert sent.count(cluster._ProgramPlugin) == 1 < sent.count(cluster._JobPlugin)
    assert not any(client.run(plugins).values())


def test_a_worker_may_be_killed_in_mid_run(client, tmp_path):
    path = write(tmp_path, mlp(64, 64, 4), shape=64)
    victims = [next(iter(client.run(os.getpid).values()))]

    def kill(stage, done, total):
        if stage == "Measuring" and 0 < done < total and victims:
            os.kill(victims.pop(), signal.SIGKILL)

    options = {"dtype": "float16", "min_digits": 2, "samples": 20_000}
    remote = nnprec.check(path, scheduler=client, progress=kill, **options)
    assert not victims
    assert remote.to_json() == nnprec.check(path, **options).to_json()


def test_a_worker_with_another_release_is_refused(client, network, monkeypatch):
    monkeypatch.setattr(cluster, "version", lambda name: "0.0.1")
    cluster.release.cache_clear()
    with pytest.raises(nnprec.UserError, match=r"has nnprec .*, and this is 0\.0\.1"):
        nnprec.analyze(network, scheduler=client)
    cluster.release.cache_clear()


def test_an_unreachable_scheduler(network, monkeypatch):
    monkeypatch.setattr(cluster, "CONNECT_SECONDS", 0.2)
    with socket.socket() as unheard:
        unheard.bind(("127.0.0.1", 0))
        for address in (f"tcp://127.0.0.1:{unheard.getsockname()[1]}", "nowhere://at all"):
            with pytest.raises(nnprec.UserError, match="cannot reach a Dask scheduler"):
                nnprec.analyze(network, scheduler=address)


def test_a_cluster_without_workers(network, monkeypatch):
    monkeypatch.setattr(cluster, "WORKER_SECONDS", 0.2)
    with local(n_workers=0) as empty, pytest.raises(nnprec.UserError, match="no workers"):
        nnprec.analyze(network, scheduler=empty.scheduler_address)
