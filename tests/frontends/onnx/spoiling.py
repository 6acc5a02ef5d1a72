"""Valid models with loops, recurrences, transforms, fusions and codes, and ways to spoil them."""

import numpy as np
from onnx import TensorProto, helper, numpy_helper

from nnprec.frontends.onnx.operators import OPERATORS
from nnprec.frontends.onnx.operators.registry import qualified
from nnprec.frontends.onnx.reading import nested
from tests.frontends.onnx.building import ints, normal, parse

# Each takes x, of shape [N, 4, 8]. `ms.` is ONNX Runtime's domain.
_CODES = "q = QuantizeLinear(x, s, z)  {}  y = DequantizeLinear(c, s, z)".format
_STEPS = "t = Transpose<perm=[1,0,2]>(x)  {}  y = Transpose<perm=[2,0,1,3]>(h)".format
_IDS = "ids = ArgMax<axis=2, keepdims=0>(x)  {}".format
NODES = [
    """y, rows = Loop(two, yes, x) <body = b (int64 i, bool go, float h) => (again, next, m) {
        again = Less(i, two)  m = MatMul(h, w)  next = Tanh(m) }>""",
    """y = If(yes) <then_branch = a () => (float t) { t = MatMul(x, w) },
        else_branch = b () => (float t) { t = Add(x, b) }>""",
    """first = ReduceMean<keepdims=0>(x, axes)
    last, y = Scan(first, x) <num_scan_inputs=1, scan_input_axes=[1], scan_output_axes=[1],
        body = b (float h, float e) => (next, out) { next = Add(h, e)  out = Tanh(next) }>""",
    _STEPS('h = LSTM<hidden_size=2>(t, lw, lr, lb, "", "", "", peep)'),
    _STEPS("h = GRU<hidden_size=2, linear_before_reset=1>(t, gw, gr)"),
    _STEPS('h = RNN<hidden_size=2, activations=["Relu"], clip=2.0>(t, rw, rr, "", lengths)'),
    _STEPS('h = ms.DynamicQuantizeLSTM(t, qlw, qlr, lb, "", "", "", "", s, z, s, z)'),
    "u = Unsqueeze(x, last)  y = DFT<onesided=1>(u, two)",
    "f = Flatten(x)  y = STFT(f, two, b)",
    "y = ms.BiasGelu(x, b)",
    "y = ms.FusedMatMul<transB=1, alpha=0.5>(x, w)",
    'm = ReduceMean<keepdims=0>(x, axes)  y = ms.FusedGemm<activation="Relu">(m, w, b)',
    'y = ms.FusedConv<activation="Clip", activation_params=[0.0, 6.0]>(x, kernel)',
    "y = ms.SkipLayerNormalization(x, x, b, b, b)",
    "y = ms.SkipSimplifiedLayerNormalization(x, x, b)",
    _IDS('y, n = ms.EmbedLayerNormalization(ids, "", w, w, "", b, b)'),
    "y = ms.Attention<num_heads=2>(x, qkv, bias, lengths)",
    "y = ms.MultiHeadAttention<num_heads=2, unidirectional=1>(x, x, x, bias, lengths)",
    """y = ms.GroupQueryAttention<num_heads=2, kv_num_heads=2, do_rotary=1>(
        x, x, x, "", "", lengths, four, turns, turns)""",
    _IDS("y = ms.RotaryEmbedding(x, ids, turns, turns)"),
    "y = ms.MatMulNBits<K=8, N=8, block_size=8, accuracy_level=4>(x, packed, b)",
    _IDS("y = ms.GatherBlockQuantized<block_size=8>(qw, ids, turns)"),
    "y = ms.DynamicQuantizeMatMul(x, qw, s, z, b)",
    """q, k, n = DynamicQuantizeLinear(x)  m = MatMulInteger(q, qw, n, z)
        f = Cast<to=1>(m)  y = Mul(f, k)""",
    "q, k, n = DynamicQuantizeLinear(x)  y = ms.QAttention<num_heads=2>(q, qqkv, bias, k, s)",
    _CODES("c = QLinearMatMul(q, s, z, qw, s, z, s, z)"),
    _CODES("c = QLinearConv(q, s, z, qkernel, s, z, s, z)"),
    _CODES('f = Flatten<axis=2>(q)  c = ms.QGemm(f, s, z, qw, s, z, "", s, z)'),
    _CODES("c = ms.QLinearAdd(q, s, z, q, s, z, s, z)"),
    _CODES("c = ms.QLinearConcat<axis=1>(s, z, q, s, z, q, s, z)"),
    _CODES("c = ms.QLinearWhere(yes, q, s, z, q, s, z, s, z)"),
    _CODES("c = ms.QLinearSoftmax<opset=13>(q, s, z, s, z)"),
    _CODES("c = ms.QLinearAveragePool<kernel_shape=[2]>(q, s, z, s, z)"),
    _CODES("d = DequantizeLinear<axis=0>(qw, b)  m = MatMul(x, d)  c = QuantizeLinear(m, s, z)"),
]
X = normal(2, 4, 8)


def _codes(*shape):
    return (abs(normal(*shape)) * 80).astype(np.uint8)


_STORED = {
    "two": 2,
    "four": 4,
    "yes": True,
    "axes": [1],
    "last": [-1],
    "lengths": ints(3, 2),
    "s": np.float32(0.05),
    "z": np.uint8(128),
    "b": normal(8),
    "bias": normal(24),
    "w": normal(8, 8),
    "qkv": normal(8, 24),
    "kernel": normal(2, 4, 3),
    "turns": normal(8, 2),
    "lw": normal(1, 8, 8),
    "lr": normal(1, 8, 2),
    "lb": normal(1, 16),
    "peep": normal(1, 6),
    "gw": normal(1, 6, 8),
    "gr": normal(1, 6, 2),
    "rw": normal(1, 2, 8),
    "rr": normal(1, 2, 2),
    "qw": _codes(8, 8),
    "qqkv": _codes(8, 24),
    "qkernel": _codes(2, 4, 3),
    "qlw": _codes(1, 8, 8),
    "qlr": _codes(1, 2, 8),
    "packed": _codes(8, 1, 4),
}
_NUMBERS = [-2, -1, 0, 1, 2, 3, 8, 2**40, -(2**63)]
_REALS = [0.0, -1.0, 0.5, 1e38, np.inf, np.nan]
_WORDS = ["", "Relu", "Clip", "reverse", "bidirectional", "SAME_UPPER", "result", "?"]


def valid(nodes):
    nodes = nodes.replace("ms.", "com.microsoft.")
    return parse(f"(float[N,4,8] x) => (float y) {{ {nodes} }}", 21, **_STORED)


def spoilt(random, nodes):
    """With one to three faults."""
    model = valid(nodes)
    for _ in range(random.choice([1, 1, 2, 3])):
        node = random.choice([*nested(model.graph.node)])
        random.choice([_inputs, _inputs, _outputs, _attribute, _attribute, _stored, _stored])(
            random, model, node
        )
    return model


def _edit(random, items, new):
    """Leaves out, replaces, adds or cuts off."""
    at = random.randint(0, len(items))
    return random.choice(
        [
            [*items[:at], *items[at + 1 :]],
            [*items[:at], new, *items[at + 1 :]],
            [*items, new],
            items[:at],
        ]
    )


def _inputs(random, model, node):
    new = random.choice(["", "x", random.choice([*_STORED]), random.choice([*node.input, ""])])
    node.input[:] = _edit(random, [*node.input], new)


def _outputs(random, model, node):
    ports = random.choice([[], *(x for a in node.attribute for x in (a.g.input, a.g.output) if x)])
    if ports:
        del ports[random.randrange(len(ports))]
    elif random.random() < 0.5:
        node.output[:] = _edit(random, [*node.output], "")
    elif not model.graph.output[1:]:
        node.output.extend([*[""] * random.randint(0, 2), "more"])
        model.graph.output.append(helper.make_empty_tensor_value_info("more"))


def _attribute(random, model, node):
    operator = OPERATORS.get(qualified(node.domain, node.op_type))
    takes = operator.parameters.values() if operator else ()
    kinds = {x.name: str(x.annotation) for x in takes if x.kind == x.KEYWORD_ONLY}
    kinds |= {x.name: "Sequence" * bool(x.ints) for x in node.attribute if x.name not in kinds}
    name = random.choice([*kinds, "scan_input_directions"])
    kept = [each for each in node.attribute if each.name != name]
    kind = kinds.get(name, "Sequence")
    values = _WORDS if "str" in kind else _REALS if "float" in kind else _NUMBERS
    value = [random.choice(values) for _ in range(random.randint(1, 3))]
    if random.random() < 0.85:
        kept.append(helper.make_attribute(name, value if "Sequence" in kind else value[0]))
    node.ClearField("attribute")
    node.attribute.extend(kept)


def _stored(random, model, node):
    """A stored input gets another shape, type or value."""
    for tensor in random.sample([*model.graph.initializer], len(_STORED)):
        if tensor.name in node.input:
            shape = _edit(random, [*tensor.dims], random.randint(0, 4))
            code = random.choice([TensorProto.FLOAT, TensorProto.INT8, TensorProto.INT64, 9, 10])
            values = numpy_helper.to_array(tensor)
            fill = random.choice(_REALS if values.dtype.kind == "f" else _NUMBERS)
            with np.errstate(all="ignore"):
                changed = [
                    np.resize(values, shape),
                    values.astype(helper.tensor_dtype_to_np_dtype(code)),
                    np.full(values.shape, fill).astype(values.dtype),
                ]
            tensor.CopyFrom(numpy_helper.from_array(random.choice(changed), tensor.name))
            return
