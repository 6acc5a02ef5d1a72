"""A scikit-learn perceptron's ONNX file, computed with NumPy in a real dtype and without nnprec."""

from pathlib import Path

import numpy as np
import onnx
from onnx import helper, numpy_helper


@np.errstate(over="ignore")  # the sigmoid of a very negative score is 0
def probabilities(path: Path, features: np.ndarray, dtype: type) -> np.ndarray:
    """Each node reads and stores `dtype`, and computes in float32 if that is wider."""

    def stored(x: np.ndarray | list[float]) -> np.ndarray:
        return np.asarray(x).astype(dtype).astype(np.promote_types(dtype, np.float32))

    graph = onnx.load(path).graph
    tensors = {each.name: stored(numpy_helper.to_array(each)) for each in graph.initializer}
    x = stored(features)
    if graph.node[0].op_type == "Scaler":
        offset, scale = (
            helper.get_node_attr_value(graph.node[0], key) for key in ("offset", "scale")
        )
        x = stored((x - stored(offset)) * stored(scale))
    for layer in ("", "1", "2"):
        scores = stored(stored(x @ tensors[f"coefficient{layer}"]) + tensors[f"intercepts{layer}"])
        x = np.maximum(scores, 0)
    positive = stored(1 / (1 + np.exp(-scores)))
    return np.hstack([stored(1 - positive), positive]).astype(np.float64)
