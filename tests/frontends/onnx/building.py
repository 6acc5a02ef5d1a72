"""Small ONNX models, written in ONNX's text syntax, and two ways to run them."""

import numpy as np
import onnx
import onnxruntime
from onnx import helper, numpy_helper

from nnprec.config.input import InputConfig
from nnprec.engine.evaluate import evaluate
from nnprec.frontends.onnx import load_onnx
from nnprec.reference.arithmetic import FLOAT64


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).normal(size=shape).astype(np.float32)


def parse(text, opset=18, **weights):
    domains = '"ai.onnx.ml" : 1, "com.microsoft" : 1, "local" : 1'
    header = f'<ir_version: 10, opset_import: ["" : {opset}, {domains}]>'
    model = onnx.parser.parse_model(f"{header} net {text}")
    model.graph.initializer.extend(
        numpy_helper.from_array(np.asarray(value), name) for name, value in weights.items()
    )
    return model


def ints(*values):
    return np.array(values, np.int32)


def single(operator, inputs, outputs="y", domain="", **attributes):
    """A model of one node, and its data. Inputs in a list are stored, and None is omitted."""
    names = ["" if x is None else f"in{i}" for i, x in enumerate(inputs)]
    data = {name: x for name, x in zip(names, inputs, strict=True) if isinstance(x, np.ndarray)}
    stored = {name: x[0] for name, x in zip(names, inputs, strict=True) if isinstance(x, list)}
    model = parse("() => () {}", **stored)
    results = outputs.split(",")
    model.graph.node.append(
        helper.make_node(operator, names, results, "node", domain=domain, **attributes)
    )
    for name, x in data.items():
        kind = helper.np_dtype_to_tensor_dtype(x.dtype)
        model.graph.input.append(helper.make_tensor_value_info(name, kind, [None, *x.shape[1:]]))
    for name in filter(None, results):
        kind = onnx.TensorProto.INT32 if name == "lengths" else onnx.TensorProto.FLOAT
        model.graph.output.append(helper.make_tensor_value_info(name, kind, None))
    return model, data


def save(folder, model, **options):
    onnx.save(model, folder / "net.onnx", **options)
    return folder / "net.onnx"


def load(path, data=None, **keys):
    return load_onnx(path, InputConfig(data=data, **keys), 0)[0]


def reference(model):
    graph = model.graph
    given = {i: FLOAT64.lift(x) for i, x in model.feed(range(model.evaluations)).items()}
    values = evaluate(graph.nodes, FLOAT64.step, given)
    return {name: values[index] for name, index in graph.outputs.items()}


def runtime(path, data):
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(path, options)
    return dict(zip((o.name for o in session.get_outputs()), session.run(None, data), strict=True))


def agreeing(folder, proto, **data):
    """The imported model, once its reference has matched ONNX Runtime on the whole data."""
    path = save(folder, proto)
    model = load(path, data)
    ours = reference(model)
    for name, expected in runtime(path, data).items():
        got = ours[name].reshape(expected.shape)
        np.testing.assert_allclose(got, expected, rtol=1e-4, atol=1e-5 * abs(expected * 1.0).max())
    return model


def layer_names(model):
    return [layer.name for layer in model.graph.layers]
