"""Holds an exported model against the simulation of its original."""

import numpy as np
import onnx

from nnprec.engine.evaluate import evaluate
from nnprec.engine.rounder import exact_inputs
from nnprec.engine.simulation import Simulator
from nnprec.frontends.onnx.export import export_mixed
from nnprec.precision.keys import Precision
from nnprec.precision.table import build_table
from tests.frontends.onnx.building import layer_names, load


def simulated(model, precision):
    graph = model.graph
    step = Simulator(build_table(graph, precision).rules).step
    given = exact_inputs(model.feed(range(model.evaluations)))
    with np.errstate(all="ignore"):
        values = evaluate(graph.nodes, step, given, keep=set(graph.outputs.values()))
    return {name: values[index] for name, index in graph.outputs.items()}


def random_dtypes(model, choices, seed):
    rng = np.random.default_rng(seed)
    return {name: str(rng.choice(choices)) for name in layer_names(model)}


def exported(source, target, data, dtypes, clamp=False):
    """The exported file, once it has passed the checker and given the simulation's bits."""
    export_mixed(source, dtypes, target, clamp_constants=clamp)
    onnx.checker.check_model(target, full_check=True)
    before, after = onnx.load(source).graph, onnx.load(target).graph
    stored = {tensor.name for tensor in before.initializer}
    assert list(after.input) == [value for value in before.input if value.name not in stored]
    assert after.output == before.output

    rules = {name: {"dtype": dtype} for name, dtype in dtypes.items()}
    expected = simulated(load(source, data), Precision({"clamp_constants": clamp}, rules))
    got = simulated(load(target, data), Precision({"dtype": "declared"}))
    declared = {value.name: value.type.tensor_type.elem_type for value in before.output}
    for name, values in expected.items():
        dtype = onnx.helper.tensor_dtype_to_np_dtype(declared[name] or onnx.TensorProto.FLOAT)
        np.testing.assert_array_equal(got[name].astype(dtype), values.astype(dtype), err_msg=name)
    return after
