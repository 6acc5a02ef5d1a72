"""Runs ONNX's own node test cases. As a script, it prints the ones that are refused or fail."""

import tempfile
import warnings
from pathlib import Path

import ml_dtypes
import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper
from onnx.backend.test.case.node import collect_testcases

from nnprec.engine.evaluate import evaluate
from nnprec.engine.simulation import Simulator
from nnprec.errors import UserError
from nnprec.frontends.onnx.lowering import OnnxLowering
from nnprec.frontends.onnx.operators import OPERATORS
from nnprec.frontends.onnx.operators.registry import qualified
from nnprec.frontends.onnx.reading import read_network
from nnprec.frontends.onnx.support import check_support
from nnprec.precision.keys import Precision
from nnprec.precision.table import build_table
from nnprec.reference.arithmetic import DOUBLE_DOUBLE, FLOAT64

# Later releases corrected what these cases expect: 1.19 tiles grouped heads, and 1.24 repeats them.
REVISED = {"Attention", "LpNormalization", "QLinearMatMul", "Resize", "RotaryEmbedding"}
UNROLLED = {"If": 1, "Loop": 2, "Scan": 0}  # how many of the first inputs decide what runs
OLD_ONNX = tuple(map(int, onnx.__version__.split(".")[:2])) < (1, 24)


def operator_of(case):
    (node,) = case.model.graph.node
    return qualified(node.domain, node.op_type)


def supported_cases():
    """Those of one supported operator. The others spell an operator out in simpler ones."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        cases = collect_testcases(None)
    return [
        case
        for case in cases
        if len(case.model.graph.node) == 1
        and "_expanded" not in case.name
        and operator_of(case)
        in {*OPERATORS, "Constant", *UNROLLED} - (REVISED if OLD_ONNX else set())
    ]


def as_array(value):
    return numpy_helper.to_array(value) if isinstance(value, TensorProto) else np.asarray(value)


def prepared(case, *, constant):
    """The model and its inputs. Axes, shapes and the like become constants, as in real models."""
    model = onnx.ModelProto()
    model.CopyFrom(case.model)
    graph = model.graph
    operator = OPERATORS.get(operator_of(case))
    static = (
        {name for i, name in enumerate(graph.node[0].input) if i in operator.static}
        if operator
        else graph.node[0].input[: UNROLLED.get(operator_of(case), 0)]
    )
    feeds = {}
    for info, value in zip(graph.input, case.data_sets[0][0], strict=True):
        if not info.type.HasField("tensor_type"):
            continue
        if constant or info.name in static:
            graph.initializer.append(numpy_helper.from_array(as_array(value), info.name))
        else:
            feeds[info.name] = as_array(value)
    # A model needs one floating-point output.
    graph.initializer.append(numpy_helper.from_array(np.float32(0), "ballast"))
    graph.output.append(helper.make_tensor_value_info("ballast", TensorProto.FLOAT, []))
    return model, feeds


def run(case, folder, *, constant):
    model, feeds = prepared(case, constant=constant)
    onnx.save(model, folder / "case.onnx")
    network = read_network(folder / "case.onnx")
    check_support(network)
    graph = OnnxLowering(network, {name: x.shape for name, x in feeds.items()}, 1, {}).graph
    # The reference of a float64 model is double-double. The engine stacks evaluations.
    wide = any(o.type.tensor_type.elem_type == TensorProto.DOUBLE for o in model.graph.output)
    numbers = DOUBLE_DOUBLE if wide else FLOAT64
    given = {
        index: numbers.lift(np.stack([feeds[name]] * 2).astype(float))
        for name, index in graph.inputs.items()
    }
    step = numbers.step
    if operator_of(case) == "DynamicQuantizeLinear":  # its float32 scale decides a case's exact tie
        step = Simulator(build_table(graph, Precision({"dtype": "declared"})).rules).step
    values = evaluate(graph.nodes, step, given)
    if missing := [o.name for o in case.model.graph.output if o.name not in graph.outputs]:
        raise UserError(f"{missing} is text")
    for info, expected in zip(case.model.graph.output, case.data_sets[0][1], strict=True):
        node, expected = graph.nodes[graph.outputs[info.name]], as_array(expected)
        assert node.shape == expected.shape
        compare(np.broadcast_to(values[node.index].real, (2, *node.shape))[1], expected, case)


def compare(got, expected, case):
    rtol, atol = case.rtol, case.atol
    if case.name.startswith("test_dft_inverse"):  # it expects float32's noise for exact zeros
        atol = float(np.spacing(abs(expected).max()))
    if expected.dtype.name in ("float16", "bfloat16") and not operator_of(case).startswith("Cast"):
        # The expected values were computed in that type, and ours in float64.
        rtol = max(rtol, 4 * float(ml_dtypes.finfo(expected.dtype).eps))
    elif "float" in expected.dtype.name:  # the graph only declares this last rounding
        with np.errstate(all="ignore"):
            got = got.astype(expected.dtype).astype(float)
    else:
        rtol = atol = 0
        source = as_array(case.data_sets[0][0][0])
        if (
            operator_of(case).startswith("Cast") and "float" in source.dtype.name
        ):  # undefined out of range
            limits = ml_dtypes.iinfo(expected.dtype)
            defined = (source >= limits.min) & (source <= limits.max)
            got, expected = got[defined], expected[defined]
    np.testing.assert_allclose(got, expected.astype(float), rtol=rtol, atol=atol)


def outcomes(folder):
    """Each case's operator, verdict and reason, with its inputs both fed and stored."""
    results = {}
    for case in supported_cases():
        try:
            run(case, folder, constant=False)
            run(case, folder, constant=True)
            verdict = "passed", ""
        except UserError as error:
            verdict = "refused", error.cause
        except Exception as error:
            verdict = "failed", repr(error)
        results[case.name] = operator_of(case), *verdict
    return results


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        for name, (_, verdict, reason) in outcomes(Path(scratch)).items():
            if verdict != "passed":
                print(verdict, name, reason)
