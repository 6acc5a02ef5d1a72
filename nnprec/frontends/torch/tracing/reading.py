"""Reads a traced program as a list of kernels. Casts become a part of the values they round."""

import math
import operator
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

import torch

from nnprec.errors import UserError
from nnprec.frontends.shared.dtypes import FLOAT, declared_format, is_float, real_type
from nnprec.frontends.torch.kernels import (
    CHANNELS_LAST,
    CONTIGUOUS,
    INPUT,
    STORED,
    STRIDED,
    Cast,
    Kernel,
    Result,
    Value,
    numpy_type,
    values_in,
)
from nnprec.frontends.torch.model.autocast import FOLLOW_STATE
from nnprec.frontends.torch.model.user_model import Running, TorchModel
from nnprec.frontends.torch.operators import has_lowering
from nnprec.frontends.torch.private import OpOverload
from nnprec.numerics.formats import FLOAT32, Format

LINE = "nnprec_line"  # among a node's `custom` notes, which decompositions keep
NARROWS_TO = "nnprec_narrows_to"  # another: autocast's type, where that is on
MODULE = "nnprec_module"  # another: the path of the module that was running
BACKWARD = "nnprec_backward"  # another, for a step of the backward pass
IN_PLACE = "nnprec_in_place"  # in the `meta` of a node that once wrote to its operand


_CASTS = frozenset({"to", "_to_copy", "type_as", "convert_element_type"})
_COPIES = frozenset(
    {"clone", "alias", "contiguous", "detach", "detach_"} | {"lift_fresh", "lift_fresh_copy"}
)
_DROPOUTS = frozenset({"dropout", "feature_dropout", "alpha_dropout", "feature_alpha_dropout"})
_IDLE = ("_assert", "sym_constrain_range", "_record_function")  # checks, and a profiler's marks
_VIEWS = frozenset(
    {"t", "transpose", "permute", "view", "reshape", "_unsafe_view", "expand", "slice", "select"}
    | {"squeeze", "unsqueeze", "flatten", "numpy_T", "mT", "split", "split_with_sizes", "chunk"}
    | {"unbind", "unflatten", "swapaxes", "swapdims", "view_as", "expand_as", "broadcast_to"}
)
# Regions under no_grad or autocast, with the position of each one's graph among the arguments.
_REGIONS = {"wrap_with_set_grad_enabled": 1, "wrap_with_autocast": 4}
_LSTM_BACKWARD = "mkldnn_rnn_layer_backward.default"
_NORMS = re.compile("(batch|layer|group|instance|rms)_norm")
_PLACEMENTS = torch.dtype | torch.device | torch.layout | torch.memory_format
_NUMBERS = frozenset({"number", "Optional[number]", "Tensor", "float", "Optional[float]"})


@dataclass(frozen=True)
class TracedProgram:
    module: Any  # of torch.fx
    leaves: Sequence[Any]  # for each placeholder: INPUT, a tensor, or None if it has no value
    first_output: int = 0  # of the stand-in's own


@cache
def is_understood(target: Any) -> bool:
    """Whether a node can be read as it is. One that writes to a tensor is first made functional."""
    if not isinstance(target, OpOverload):
        return target is operator.getitem or getattr(target, "__name__", "") in _REGIONS
    name = target._opname
    if name in _CASTS | _COPIES | _DROPOUTS or name.startswith(_IDLE):
        return True
    return not target._schema.is_mutable and has_lowering(_name_of(target))


@cache
def is_composite_view(target: Any) -> bool:
    """Such as `reshape` or `narrow`, which other operators carry out."""
    if not isinstance(target, OpOverload) or target._opname in _CASTS | _COPIES:
        return False
    return bool(target.is_view and target._can_decompose())


def is_random(target: Any) -> bool:
    return torch.Tag.nondeterministic_seeded in getattr(target, "tags", ())


class ProgramReader:
    def __init__(self, model: TorchModel, running: Running) -> None:
        self.kernels: list[Kernel] = []
        self._model, self._stored = model, dict[int, Value]()
        floats = running.floats, running.autocast
        formats = [FLOAT32, *(declared_format(numpy_type(x)) for x in floats if x)]
        self._extremes = {format.largest: format for format in formats}

    def leaf(self, node: Any, kind: str, arguments: Mapping[str, Any]) -> Value:
        results = self._results(node)
        self.kernels.append(Kernel(kind, arguments, results, self._format(node, results)))
        return Value(len(self.kernels) - 1)

    def stored(self, node: Any, name: str, tensor: Any) -> Value:
        """Tied weights are one leaf. It has the user's values, which the mode's type rounds."""
        if not torch.is_tensor(tensor) or tensor.layout != torch.strided:
            raise self._mistake(node, f"'{name or node.name}' is not a dense tensor")
        if id(tensor) not in self._stored:
            values = torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor
            value = self.leaf(node, STORED, {"name": name, "tensor": values})
            cast = Cast(name.rpartition(".")[0], self.kernels[-1].format, of_parameter=True)
            # A narrow type may stand for another format, so it counts even if it holds the values.
            rounded = tensor.is_floating_point() and cast.format.bits < max(32, 8 * tensor.itemsize)
            self._stored[id(tensor)] = replace(value, casts=(cast,)) if rounded else value
        return self._stored[id(tensor)]

    def read(self, module: Any, inputs: Sequence[Any]) -> Any:
        known: dict[Any, Any] = {}
        given = iter(inputs)
        for node in module.graph.nodes:
            args, kwargs = torch.fx.map_arg((node.args, node.kwargs), known.__getitem__)
            if node.op == "placeholder":
                known[node] = next(given)
            elif node.op == "get_attr":
                known[node] = getattr(module, node.target)
            elif node.op == "output":
                return args[0]
            else:
                known[node] = self._call(node, args, kwargs)

    def _call(self, node: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        target = node.target
        if target is operator.getitem:
            return args[0][args[1]]
        if (position := _REGIONS.get(getattr(target, "__name__", ""))) is not None:
            return self.read(args[position], args[position + 1 :])
        if not is_understood(target):
            self._results(node)  # a shape that depends on values is the better explanation
            name = _name_of(target) if hasattr(target, "namespace") else target.__name__
            fault = "random" if is_random(target) else "not supported"
            raise self._mistake(node, f"the operator {name} is {fault}")
        name = target._opname
        if name.startswith(_IDLE):
            return None
        if name in _DROPOUTS and args[1] and args[2]:
            raise self._mistake(node, "this dropout is random even in eval()")
        if name in _COPIES | _DROPOUTS:
            return args[0]
        if name in _CASTS:
            return self._cast(node, args[0])
        return self._kernel(node, target, args, kwargs)

    def _cast(self, node: Any, value: Value) -> Value:
        source, (result,) = node.args[0].meta["val"].dtype, self._results(node)
        assert result
        if source.is_complex != result.is_complex:
            return self._add(node, "to", {"self": value})[0]
        source = _of_parts(source)
        if not (source.is_floating_point and is_float(result.dtype)):
            same = numpy_type(source) == result.dtype
            return value if same else self._add(node, "to", {"self": value})[0]
        format = self._format(node, [result])
        if format.holds(declared_format(numpy_type(source))):
            # A rule may widen the input, and then the model's own cast of it does round.
            is_input = self.kernels[value.kernel].operator == INPUT and not value.casts
            if not is_input or format.bits >= FLOAT32.bits:
                return value
            return replace(value, casts=(Cast(_module(node), format, of_parameter=True),))
        cast = Cast(_module(node), format, line=_line(node), backward=_is_backward(node))
        return replace(value, casts=(*value.casts, cast))

    def _kernel(
        self, node: Any, target: Any, args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> Any:
        defaults, numeric, keywords = _schema_of(target)
        given = {**defaults, **dict(zip(defaults, args, strict=False)), **kwargs}
        arguments = {name: self._plain(node, x) for name, x in given.items()}
        operands = (arguments[name] for name in numeric)
        given_numbers = [x for x in operands if isinstance(x, int | float | complex)]
        numbers = tuple(float(part) for x in given_numbers for part in _parts(x))
        name = self._variant(node, _name_of(target))
        mixed = bool(node.meta.get(IN_PLACE) or _NORMS.search(name))
        fields = {"keywords": keywords, "numbers": numbers, "mixed": mixed, "layout": _layout(node)}
        values = self._add(node, name, arguments, **fields)
        return values if isinstance(node.meta["val"], list | tuple) else values[0]

    def _variant(self, node: Any, name: str) -> str:
        """The name to lower a node by, where that depends on what a `Tensor` does not show."""
        if name.startswith("as_strided"):
            x = node.args[0].meta["val"]
            if not x.is_contiguous() or x.storage_offset():
                raise self._mistake(node, "as_strided is supported only on a contiguous tensor")
        if "index_put" in name:
            types = {x.meta["val"].dtype for x in node.args[1] if x}
            return "masked_put" if types & {torch.bool, torch.uint8} else name
        return name

    def _add(self, node: Any, name: str, arguments: dict[str, Any], **fields: Any) -> list[Value]:
        """A view of a parameter is still a parameter, which is rounded where it is used.

        Below autograd most nodes are views, so there none has a result of its own.
        """
        first = next(values_in(tuple(arguments.values())), None)
        view = name.partition(".")[0] in _VIEWS and first is not None
        of_parameter = view and first is not None and self._is_parameter(first)
        view = of_parameter or (view and self._model.needs_autograd)
        fields |= {"is_view": view, "view_of_parameter": of_parameter}
        casts = first.casts if first and view else ()
        if first and view:
            arguments = {**arguments, next(iter(arguments)): replace(first, casts=())}
        results, line = self._results(node), _line(node)
        format, module = self._format(node, results), _module(node)
        narrow = node.meta.get("custom", {}).get(NARROWS_TO)
        if narrow and format == FLOAT32 and name.removesuffix(".default") in FOLLOW_STATE.split():
            format, fields["wide_state"] = declared_format(numpy_type(narrow)), True
        if name == _LSTM_BACKWARD:  # it gives float32, whatever it computes in
            format = self._format(node, self._results(node.args[0]))
            fields["wide_state"] = format != FLOAT32
        self.kernels.append(
            Kernel(name, arguments, results, format, module, line, _is_backward(node), **fields)
        )
        return [Value(len(self.kernels) - 1, position, casts) for position in range(len(results))]

    def _is_parameter(self, value: Value) -> bool:
        kernel = self.kernels[value.kernel]
        return kernel.operator == STORED or kernel.view_of_parameter

    def _plain(self, node: Any, argument: Any) -> Any:
        if isinstance(argument, list | tuple):
            return tuple(self._plain(node, each) for each in argument)
        if isinstance(argument, float) and abs(argument) in self._extremes:
            return self._extreme(node, argument)
        return None if isinstance(argument, _PLACEMENTS) else argument

    def _extreme(self, node: Any, number: float) -> Value:
        """`finfo(dtype).min` is float32's in every mode, and a cast makes it the format's own."""
        tensor = torch.tensor(math.copysign(FLOAT32.largest, number), dtype=torch.float32)
        arguments, format = {"name": "finfo", "tensor": tensor}, self._extremes[abs(number)]
        self.kernels.append(Kernel(STORED, arguments, [Result((), FLOAT)], FLOAT32))
        cast = Cast(_module(node), format, of_parameter=True)
        return Value(len(self.kernels) - 1, casts=(cast,) if format.bits < FLOAT32.bits else ())

    def _results(self, node: Any) -> list[Result | None]:
        found = node.meta.get("val")
        results: list[Result | None] = []
        for each in found if isinstance(found, list | tuple) else [found]:
            if isinstance(each, torch.SymInt | torch.SymFloat | torch.SymBool) or (
                torch.is_tensor(each) and not all(isinstance(n, int) for n in each.shape)
            ):
                raise self._mistake(node, "a shape or a Python number depends on a tensor's values")
            try:
                results.append(_result(each) if torch.is_tensor(each) else None)
            except (TypeError, ValueError):
                raise self._mistake(node, f"the type {each.dtype} is not supported") from None
        return results

    def _format(self, node: Any, results: Sequence[Result | None]) -> Format:
        """Its result's or, as for a comparison, the widest of its operands'."""
        types = [each.dtype for each in results if each]
        if not any(map(is_float, types)):
            operands = filter(torch.is_tensor, (x.meta.get("val") for x in node.all_input_nodes))
            widest = sorted(operands, key=lambda x: (not x.ndim, -x.itemsize))
            types += [_result(x).dtype for x in widest]
        try:
            return declared_format(*types)
        except ValueError as error:
            raise self._mistake(node, str(error)) from None

    def _mistake(self, node: Any, cause: str) -> UserError:
        if module := _module(node):
            cause += f", in '{module}'"
        return UserError(cause, place=_line(node) or self._model.place)


@cache
def _schema_of(target: Any) -> tuple[Mapping[str, Any], Sequence[str], frozenset[str]]:
    """Each argument's default, those that may be operands, and those that have no position."""
    schema = target._schema.arguments
    numeric = [x.name for x in schema if str(x.type) in _NUMBERS]
    keywords = frozenset(x.name for x in schema if x.kwarg_only)
    return {x.name: x.default_value for x in schema}, numeric, keywords


def _name_of(target: Any) -> str:
    return f"{target.namespace}::{target.__name__}".removeprefix("aten::")


def _result(x: Any) -> Result:
    return Result(tuple(x.shape), real_type(numpy_type(_of_parts(x.dtype))), x.is_complex())


def _parts(number: complex) -> tuple[float, ...]:
    return (number.real, number.imag) if number.imag else (number.real,)


def _of_parts(dtype: Any) -> Any:
    return dtype.to_real() if dtype.is_complex else dtype


def _layout(node: Any) -> str:
    x: Any = next((each.meta.get("val") for each in node.all_input_nodes), None)
    if not torch.is_tensor(x) or x.is_contiguous():
        return CONTIGUOUS
    formats = torch.channels_last, torch.channels_last_3d
    return CHANNELS_LAST if any(x.is_contiguous(memory_format=f) for f in formats) else STRIDED


def _module(node: Any) -> str:
    return str(node.meta.get("custom", {}).get(MODULE, ""))


def _line(node: Any) -> str:
    return str(node.meta.get("custom", {}).get(LINE, ""))


def _is_backward(node: Any) -> bool:
    return bool(node.meta.get("custom", {}).get(BACKWARD))
