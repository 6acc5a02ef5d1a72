"""The executor for a Dask cluster.

The program, with its weights, goes to the workers as a plugin: once to each, and again to one that
joins or restarts. Each job follows as another plugin, and each batch brings its own samples.
"""

import hashlib
import io
import pickle
import time
import uuid
import warnings
from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from functools import cache
from importlib.metadata import version
from pathlib import Path
from typing import Any
from weakref import WeakSet

from distributed import Client, KilledWorker, WorkerPlugin, get_worker
from distributed.comm import CommClosedError

from nnprec.engine import blas
from nnprec.engine.executor import POLL_SECONDS, Batch, Executor, Progress, Submit
from nnprec.engine.model import Model, Samples, StoredSamples
from nnprec.engine.program import Program
from nnprec.errors import UserError
from nnprec.graph.nodes import Node

CONNECT_SECONDS = 5  # to wait for the scheduler
WORKER_SECONDS = 15  # to wait for a first worker, or for another once all are gone


@contextmanager
def connected(scheduler: object, progress: Progress | None) -> Iterator[Executor]:
    """`scheduler` is an address, or a client that stays open."""
    with ExitStack() as stack:
        stack.enter_context(warnings.catch_warnings(action="ignore"))
        client = (
            scheduler if isinstance(scheduler, Client) else stack.enter_context(_open(scheduler))
        )
        try:
            executor = Cluster(client, progress)
            stack.callback(executor.close)
            yield executor
        except KilledWorker as error:
            cause = "a batch killed each worker that took it"
            raise _mistake(cause, "they may need more memory") from error
        except (CommClosedError, CancelledError) as error:
            raise _mistake("the connection to the scheduler was lost") from error


class Cluster(Executor):
    is_local = False

    def __init__(self, client: Client, progress: Progress | None) -> None:
        super().__init__(progress)
        self._client, self._name = client, f"nnprec-{uuid.uuid4().hex}"
        self._sent: Program | None = None
        self._await_workers()
        for worker, theirs in client.run(release, on_error="return").items():
            if theirs != release():
                raise _other_release(worker, theirs)

    def close(self) -> None:
        for name in (self._name, f"{self._name}-job"):
            with suppress(Exception):  # it was never sent, or the scheduler has gone
                self._client.unregister_worker_plugin(name)

    @contextmanager
    def _workers(
        self, job: Callable[[Batch], Any], model: Model, program: Program
    ) -> Iterator[tuple[Submit, int]]:
        if program is not self._sent:
            self._client.register_plugin(_ProgramPlugin(program), name=self._name)
            self._sent = program
        self._client.register_plugin(_JobPlugin(job, model, program), name=f"{self._name}-job")
        futures: WeakSet[Any] = WeakSet()

        def submit(batch: Batch) -> Any:
            samples = model.samples_in(batch.evaluations)
            part = model.samples.part(samples.start, samples.stop)
            arguments = self._name, release(), batch.evaluations, pickle.dumps(part)
            futures.add(future := self._client.submit(_run, *arguments, pure=False))
            return future

        try:
            yield submit, sum(self._await_workers().values())
        finally:
            self._client.cancel([future for future in futures if not future.done()])

    def _finishes(self, future: Any) -> bool:
        try:
            future.exception(POLL_SECONDS)
            return True
        except TimeoutError:
            self._await_workers()
            return False

    def _await_workers(self) -> dict[str, int]:
        """Each worker's threads."""
        deadline = time.monotonic() + WORKER_SECONDS
        while not (threads := self._client.nthreads()):
            if time.monotonic() > deadline:
                raise _mistake("the cluster has no workers", "start one with: dask worker ADDRESS")
            time.sleep(POLL_SECONDS / 5)
        return dict(threads)


@cache
def release() -> str:
    """The version, and a digest of the source, since that changes between versions too."""
    files = sorted(Path(__file__).parents[1].rglob("*.py"))
    digest = hashlib.sha256("".join(file.read_text("utf-8") for file in files).encode())
    return f"{version('nnprec')} ({digest.hexdigest()[:8]})"


class _ProgramPlugin(WorkerPlugin):  # type: ignore[misc]
    def __init__(self, program: Program) -> None:
        self.program = program


class _JobPlugin(WorkerPlugin):  # type: ignore[misc]
    """Pickled with references to the program and its nodes, and without any samples."""

    def __init__(self, job: Callable[[Batch], Any], model: Model, program: Program) -> None:
        nodes = program.graph.nodes

        class Pickler(pickle.Pickler):
            def persistent_id(self, x: object) -> object:
                if isinstance(x, Node):
                    return x.index if x.index < len(nodes) and nodes[x.index] is x else None
                return "program" if x is program else "graph" if x is program.graph else None

            def reducer_override(self, x: object) -> Any:
                if isinstance(x, Model):
                    empty = StoredSamples({}, 0, x.samples.count)
                    bare = replace(x, samples=empty, calibration=None, witness=None, parts=())
                    return type(x), tuple(vars(bare).values())
                return NotImplemented

        Pickler(file := io.BytesIO(), pickle.HIGHEST_PROTOCOL).dump((job, model))
        self._pickled = file.getvalue()
        self._loaded: tuple[Callable[[Batch], Any], Model] | None = None

    def load(self, program: Program) -> tuple[Callable[[Batch], Any], Model]:
        class Unpickler(pickle.Unpickler):
            def persistent_load(self, key: Any) -> object:
                named = {"program": program, "graph": program.graph}
                return named[key] if key in named else program.graph.nodes[key]

        self._loaded = self._loaded or Unpickler(io.BytesIO(self._pickled)).load()
        return self._loaded


def _run(name: str, wanted: str, evaluations: range, part: bytes) -> Any:
    """On a worker, which may have joined after the others were checked."""
    worker = get_worker()
    if release() != wanted:
        raise _mistake(f"the worker {worker.address} has nnprec {release()}, and this is {wanted}")
    job, model = worker.plugins[f"{name}-job"].load(worker.plugins[name].program)
    samples: Samples = pickle.loads(part)
    with blas.single_threaded():
        return job(Batch(replace(model, samples=samples), evaluations))


def _open(address: object) -> Client:
    if not isinstance(address, str) or not address.strip():
        raise _mistake("expected a scheduler's address, or a Dask client")
    try:
        return Client(address, timeout=CONNECT_SECONDS, set_as_default=False)
    except (OSError, ValueError, TypeError, RuntimeError) as error:
        hint = "an address looks like tcp://HOST:8786"
        raise _mistake(f"cannot reach a Dask scheduler at '{address}'", hint) from error


def _other_release(worker: str, theirs: object) -> UserError:
    has = f"nnprec {theirs}" if isinstance(theirs, str) else "another nnprec, or none"
    return _mistake(
        f"the worker {worker} has {has}, and this is {release()}", "install the same one"
    )


def _mistake(cause: str, hint: str | None = None) -> UserError:
    return UserError(cause, place="--scheduler", hint=hint)
