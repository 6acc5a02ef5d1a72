"""A model with any number of outputs."""

from tests.frontends.onnx.building import normal
from tests.frontends.onnx.quantising import named


def many_outputs(folder, count):
    """Every fourth head cancels, so that the plan is a mix."""
    ports = ", ".join(f"float[N,4] y{i}" for i in range(count))
    heads = " ".join(f"y{i} = MatMul({'b' if i % 4 else 'c'}, w{i})" for i in range(count))
    weights = {f"w{i}": normal(32, 4, seed=i) for i in range(count)}
    weights |= {name: x - x.mean(0) for name, x in [*weights.items()][::4]}
    text = f"(float[N,16] x) => ({ports}) {{ a = MatMul(x, w) b = Tanh(a) c = Add(b, k) {heads} }}"
    return named(folder, "heads", text, w=normal(16, 32) / 4, k=normal(32) * 0 + 30, **weights)
