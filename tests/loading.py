"""Writing small files, and running or refusing them."""

import pytest

from nnprec.engine.evaluate import evaluate
from nnprec.errors import UserError
from nnprec.frontends.job import load_job
from nnprec.reference.arithmetic import FLOAT64


def load(folder, text, **options):
    path = folder / "net.yaml"
    path.write_bytes(text if isinstance(text, bytes) else text.encode())
    return load_job(path, **options)


def refusal(folder, text, **options):
    """The message, with paths relative to the folder."""
    with pytest.raises(UserError) as caught:
        load(folder, text, **options)
    return str(caught.value).replace(f"{folder}/", "")


def samples(job):
    return job.model.samples.read(0, job.model.samples.count)["input"]


def parameters(graph):
    return {
        node.attrs["name"]: node.value
        for node in graph.nodes
        if node.op == "constant" and "." in node.attrs["name"]
    }


def output(model):
    """The last output in float64, with one row for each sample."""
    given = {i: FLOAT64.lift(v) for i, v in model.feed(range(model.evaluations)).items()}
    values = evaluate(model.graph.nodes, FLOAT64.step, given)
    y = values[[*model.graph.outputs.values()][-1]]
    return y.reshape(-1, *y.shape[2:])
