"""Small ONNX models, with the operators and the inputs that a YAML network lacks."""

import numpy as np

from tests.frontends.onnx.building import parse

IMAGE, STEPS, VECTOR = "float[N,2,3,3] x", "float[3,1,2] x", "float[N,3] x"
DENSE, LAST = {"w": (3, 3), "b": (3,)}, {"w": (3, 3), "b": (3,), "v": (3, 2)}
GEMM = "h = Gemm(x, w, b) "

# The inputs, the nodes, and each weight: its shape if it is drawn, or else its value.
MODELS = {
    "lstm": (
        STEPS,
        "y = LSTM<hidden_size=2>(x, w, r, b)",
        {"w": (1, 8, 2), "r": (1, 8, 2), "b": (1, 16)},
    ),
    "gru": (
        STEPS,
        "y = GRU<hidden_size=2>(x, w, r, b)",
        {"w": (1, 6, 2), "r": (1, 6, 2), "b": (1, 12)},
    ),
    "conv2d": (
        IMAGE,
        "c = Conv<pads=[1,0,0,1]>(x, w, b) p = PRelu(c, s) y = MaxPool<kernel_shape=[2,2]>(p)",
        {"w": (2, 2, 2, 2), "b": (2,), "s": (2, 1, 1)},
    ),
    "transposed conv": (
        IMAGE,
        "c = ConvTranspose<strides=[2,1]>(x, w) y = AveragePool<kernel_shape=[3,3]>(c)",
        {"w": (2, 1, 2, 2)},
    ),
    "residual": (
        IMAGE,
        "c = Conv(x, w) n = BatchNormalization(c, g, b, m, v) h = HardSwish(n) s = Add(h, x) "
        "y = GlobalAveragePool(s)",
        {"w": (2, 2, 1, 1), "g": (2,), "b": (2,), "m": (2,), "v": np.float32([0.5, 2])},
    ),
    "clip": (
        VECTOR,
        GEMM + "c = Clip(h, low, high) y = MatMul(c, v)",
        {**LAST, "low": np.float32(-0.3), "high": np.float32(0.7)},
    ),
    "open clip": (
        VECTOR,
        GEMM + "y = Clip(h, low, high)",
        {**DENSE, "low": np.finfo(np.float32).min, "high": np.float32(np.inf)},
    ),
    "channels": (VECTOR, GEMM + "t = Sigmoid(h) m = Mul(t, b) y = Selu(m)", DENSE),
    "gate": (VECTOR, GEMM + "t = Softsign(h) m = Mul(t, x) y = Min(m, h)", DENSE),
    "two inputs": (
        "float[2,3] x, float[2,3] z",
        GEMM + "d = Sub(h, z) a = Abs(d) y = ReduceMax(a)",
        DENSE,
    ),
    "remainder": (
        VECTOR,
        "m = Mul(x, f) i = Cast<to=7>(m) r = Mod(i, n) y = Cast<to=1>(r)",
        {"f": np.float32(7), "n": np.int64(3)},
    ),
    "many classes": (VECTOR, "h = MatMul(x, w) y = Softmax(h)", {"w": (3, 12)}),
    "a level for each class": (
        VECTOR,
        GEMM + "i = ArgMax<axis=1>(h) y = Gather(levels, i)",
        {**DENSE, "levels": (3, 2)},
    ),
    "the winner's other score": (
        VECTOR,
        GEMM + "i = ArgMax<axis=1>(h) y = GatherElements<axis=1>(x, i)",
        DENSE,
    ),
    "codes": (
        VECTOR,
        GEMM + "q = QuantizeLinear(h, s, z) d = DequantizeLinear(q, s, z) y = MatMul(d, v)",
        {**LAST, "s": np.float32(0.02), "z": np.int8(-20)},
    ),
    "too large a factor": (
        VECTOR,
        "s = Sign(x) r = Relu(s) y = Mul(r, n)",
        {"n": np.float32(1e6)},
    ),
}


def onnx_model(name, random):
    inputs, nodes, given = MODELS[name]
    weights = {
        key: np.float32(0.7 * random.normal(size=x)) if isinstance(x, tuple) else x
        for key, x in given.items()
    }
    return parse(f"({inputs}) => (y) {{ {nodes} }}", **weights)
