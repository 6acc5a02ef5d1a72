"""Holds `--original` against ONNX Runtime, on converted versions of MiniLM and ResNet-18.

Usage: python -m benchmarks.converted [NAME ...], such as minilm-qdq. It needs `make models`.
"""

import logging
import shutil
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
from onnx.helper import make_graph, make_node
from onnx.numpy_helper import from_array, to_array
from onnxruntime import quantization

import nnprec

FOLDER = Path(__file__).resolve().parent.parent / "build" / "models"
GOAL = 0.1  # digits


class Samples(quantization.CalibrationDataReader):
    def __init__(self, source: Path) -> None:
        self.left = iter([dict(np.load(source.with_suffix(".npz")))])

    def get_next(self) -> dict | None:
        return next(self.left, None)


def published(source: Path, target: Path) -> None:
    from huggingface_hub import hf_hub_download

    shutil.copyfile(hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model_quantized.onnx"), target)


def dynamic(source: Path, target: Path) -> None:
    quantization.quantize_dynamic(source, target, weight_type=quantization.QuantType.QUInt8)


def static(format: quantization.QuantFormat, source: Path, target: Path) -> None:
    """Quantising the addition of BERT's mask would leave no digit to compare."""
    kinds = ["MatMul", "Gather"] if "minilm" in source.name else None
    quantization.quantize_static(
        source,
        target,
        Samples(source),
        format,
        kinds,
        activation_type=quantization.QuantType.QUInt8,
        weight_type=quantization.QuantType.QUInt8,
    )


def four_bits(source: Path, target: Path) -> None:
    """The quantiser takes only MatMul, so a last Gemm is first written as MatMul and Add."""
    from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer
    from onnxruntime.quantization.onnx_model import ONNXModel

    model = ONNXModel(onnx.load(source))
    model.replace_gemm_with_matmul()
    quantiser = MatMulNBitsQuantizer(model.model, block_size=32, is_symmetric=False)
    quantiser.process()
    quantiser.model.save_model_to_file(str(target))


def float16(source: Path, target: Path) -> None:
    from onnxruntime.transformers.onnx_model import OnnxModel

    model = OnnxModel(onnx.load(source))
    model.convert_float_to_float16(keep_io_types=True, use_symbolic_shape_infer=False)
    model.save_model_to_file(str(target))


def optimised(source: Path, target: Path) -> None:
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.optimized_model_filepath = str(target)
    onnxruntime.InferenceSession(source, options)


def fused(source: Path, target: Path) -> None:
    from onnxruntime.transformers.optimizer import optimize_model

    optimize_model(str(source), "bert", 12, 384, opt_level=0).save_model_to_file(str(target))


def fused_dynamic(source: Path, target: Path) -> None:
    fused(source, target)
    float32 = {"DefaultTensorType": onnx.TensorProto.FLOAT}
    quantization.quantize_dynamic(
        target, target, weight_type=quantization.QuantType.QUInt8, extra_options=float32
    )


CONVERSIONS: dict[str, Callable[[Path, Path], None]] = {
    "dynamic": dynamic,
    "qdq": partial(static, quantization.QuantFormat.QDQ),
    "qoperator": partial(static, quantization.QuantFormat.QOperator),
    "4bit": four_bits,
    "float16": float16,
    "optimised": optimised,
}
CASES = {
    f"{model}-{name}": x for model in ("minilm", "resnet18") for name, x in CONVERSIONS.items()
}
CASES |= {"minilm-published": published, "minilm-fused": fused, "minilm-fused8": fused_dynamic}


def storing_float16(model: onnx.ModelProto) -> onnx.ModelProto:
    """On a CPU, ONNX Runtime keeps float16 values in float32 from node to node, and a GPU does not.

    So the model is put in float32, and each float16 result is cast there and back.
    """
    half, single, graph = onnx.TensorProto.FLOAT16, onnx.TensorProto.FLOAT, model.graph
    inferred = onnx.shape_inference.infer_shapes(model).graph.value_info
    halves = {x.name for x in inferred if x.type.tensor_type.elem_type == half}
    attributes = [attribute for node in graph.node for attribute in node.attribute]
    for tensor in (*graph.initializer, *(attribute.t for attribute in attributes)):
        if tensor.data_type == half:
            tensor.CopyFrom(from_array(to_array(tensor).astype(np.float32), tensor.name))
    for attribute in (x for x in attributes if x.name == "to" and x.i == half):
        attribute.i = single
    nodes = []
    for node in graph.node:
        nodes.append(node)
        if (name := node.output[0]) in halves:
            node.output[0] = f"{name}:wide"
            nodes.append(make_node("Cast", [f"{name}:wide"], [f"{name}:half"], to=half))
            nodes.append(make_node("Cast", [f"{name}:half"], [name], to=single))
    graph.CopyFrom(make_graph(nodes, graph.name, graph.input, graph.output, graph.initializer))
    return model


def runtime(path: Path, data: dict, storing: bool) -> np.ndarray:
    """The file as it is written: the optimiser would fuse a QDQ file's steps into other kernels."""
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.log_severity_level = 4
    model = onnx.load(path)
    content = (storing_float16(model) if storing else model).SerializeToString()
    return onnxruntime.InferenceSession(content, options).run(None, data)[0].astype(float)


def runtime_digits(source: Path, target: Path, data: dict, storing: bool = True) -> float:
    """Against the original's exact output, which is nnprec's reference for the original alone."""
    dump = source.with_suffix(".exact.npz")
    if not dump.exists():
        nnprec.analyze(source, data=data, dtype="float32", dump=dump)
    with np.load(dump) as arrays:
        exact = arrays[[name for name in arrays if "reference" in name][-1]]
    found = runtime(target, data, storing)
    judged = data["attention_mask"] > 0 if "attention_mask" in data else slice(None)
    exact, found = exact.reshape(found.shape)[judged], found[judged]
    return float(-np.log10(np.linalg.norm(found - exact) / np.linalg.norm(exact)))


def main(names: list[str]) -> int:
    logging.disable(logging.WARNING)
    print(f"{'file':20}{'runtime':>9}{'measured':>10}{'predicted':>11}{'layers':>8}{'seconds':>9}")
    missed = 0
    for name in names or sorted(CASES):
        source, target = FOLDER / f"{name.split('-')[0]}.onnx", FOLDER / f"{name}.onnx"
        if not target.exists():
            CASES[name](source, target)
        data = dict(np.load(source.with_suffix(".npz")))
        wanted, start = runtime_digits(source, target, data), time.process_time()
        (run,) = nnprec.analyze(target, original=source, data=data).runs
        missed += (miss := abs(run.output.digits - wanted) > GOAL)
        print(
            f"{name:20}{wanted:9.2f}{run.output.digits:10.2f}"
            f"{run.output.predicted_digits or np.nan:11.2f}{len(run.layers):8}"
            f"{time.process_time() - start:9.1f}{'  missed' * miss}",
            flush=True,
        )
        if CASES[name] is float16:
            print(f"{'  left alone':20}{runtime_digits(source, target, data, storing=False):9.2f}")
    return int(missed > 0)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
