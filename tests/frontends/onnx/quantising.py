"""Small networks, and what ONNX Runtime's own tools make of them."""

import logging

import numpy as np
import onnx
import onnxruntime
from onnxruntime import quantization

from tests.frontends.onnx.building import normal, parse

UINT8 = quantization.QuantType.QUInt8


class Batches(quantization.CalibrationDataReader):
    def __init__(self, x):
        self.left = iter([{"x": x}])

    def get_next(self):
        return next(self.left, None)


def named(folder, name, text, **weights):
    """Each node has its output's name, in capitals."""
    model = parse(text, 17, **weights)
    for node in model.graph.node:
        node.name = node.output[0].upper()
    onnx.save(model, folder / f"{name}.onnx")
    return folder / f"{name}.onnx"


def mlp(folder, seed=0, name="mlp", **replaced):
    text = """(float[N,32] x) => (float[N,8] y) {
        h = Gemm(x, w1, b1)  a = Relu(h)  g = MatMul(a, w2)  c = Tanh(g)  y = MatMul(c, w3)
    }"""
    shapes = {"w1": (32, 64), "b1": (64,), "w2": (64, 64), "w3": (64, 8)}
    weights = {key: normal(*shape, seed=seed) / 6 for key, shape in shapes.items()}
    return named(folder, name, text, **weights | replaced)


def cnn(folder):
    text = """(float[N,3,8,8] x) => (float[N,8] y) {
        c = Conv<pads=[1,1,1,1]>(x, w1, b1)  n = BatchNormalization(c, gain, b1, b1, variance)
        a = Relu(n)  p = MaxPool<kernel_shape=[2,2], strides=[2,2]>(a)
        d = Conv<pads=[1,1,1,1], group=2>(p, w2)  l = LeakyRelu<alpha=0.1>(d)  s = Sigmoid(d)
        m = Mul(l, s)  r = Add(m, p)  j = Concat<axis=1>(r, l)
        v = AveragePool<kernel_shape=[2,2]>(j)  g = GlobalAveragePool(v)  f = Flatten(g)
        z = Gemm<transB=1>(f, w3, b1)  y = Softmax(z)
    }"""
    weights = {"w1": normal(8, 3, 3, 3) / 5, "w2": normal(8, 4, 3, 3) / 6, "w3": normal(8, 16) / 4}
    norm = {"b1": normal(8) / 3, "gain": normal(8, seed=1), "variance": 1 + normal(8, seed=2) ** 2}
    return named(folder, "cnn", text, **weights, **norm)


def static(source, x, format="QDQ", **options):
    target = source.with_name("converted.onnx")
    logging.disable(logging.WARNING)
    kinds = {"activation_type": UINT8, "weight_type": UINT8}
    quantization.quantize_static(
        source, target, Batches(x), quantization.QuantFormat[format], **kinds | options
    )
    logging.disable(logging.NOTSET)
    return target


def dynamic(source, x=None, **options):
    target = source.with_name("converted.onnx")
    quantization.quantize_dynamic(source, target, weight_type=UINT8, **options)
    return target


def optimised(source, x=None):
    options, target = onnxruntime.SessionOptions(), source.with_name("optimised.onnx")
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.optimized_model_filepath = str(target)
    onnxruntime.InferenceSession(source, options)
    return target


def as_written(path, x, name="y"):
    """Without the optimiser, which would fuse a QDQ file's steps into other kernels."""
    model, options = onnx.load(path), onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    if name != "y":
        model.graph.output.append(onnx.helper.make_empty_tensor_value_info(name))
    return onnxruntime.InferenceSession(model.SerializeToString(), options).run([name], {"x": x})[0]


@np.errstate(divide="ignore")
def digits(found, true):
    return -np.log10(np.linalg.norm(found - true) / np.linalg.norm(true))
