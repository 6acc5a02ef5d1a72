"""Builds one graph from a model's traces: a layer for each kernel, with its format in each mode."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from functools import partial
from itertools import zip_longest
from typing import Any

import numpy as np

from nnprec.config.document import as_array
from nnprec.data.stored import Stored
from nnprec.engine.model import GRADIENT, LOSS, LOSS_SCALE, TARGETS
from nnprec.errors import UserError
from nnprec.frontends.shared.dtypes import Constant, converted, declared_format, is_float, wrapped
from nnprec.frontends.shared.importer import Importer, TypedTensor, blaming
from nnprec.frontends.shared.registry import Call
from nnprec.frontends.torch.kernels import (
    INPUT,
    STORED,
    Cast,
    Kernel,
    KernelTrace,
    Result,
    Step,
    Value,
    merged,
    values_in,
    with_values,
)
from nnprec.frontends.torch.operators import lowered
from nnprec.graph.nodes import GRADIENT_LAYER, INPUT_LAYER, VIEW, Graph, Role, Trait
from nnprec.graph.noise import Noise
from nnprec.graph.tensor import Tensor
from nnprec.numerics.arrays import Array
from nnprec.numerics.formats import FLOAT32, Format
from nnprec.ops.complex import Complex
from nnprec.ops.elementwise import truncate
from nnprec.ops.indexing import MAX_FOLDED
from nnprec.precision.keys import DECLARED

_Formats = Mapping[str, Format]  # by mode
_ModeNames = frozenset[str]
_LARGE = 2**20  # values in a parameter
# Their integer results may overflow: in uint8, 200 + 100 is 44, and in bool 1 + 1 is 1.
_WRAPPING = frozenset(
    {"add", "sub", "rsub", "mul", "neg", "abs", "pow", "square", "bitwise_not", "to", "copy"}
    | {"sum", "prod", "cumsum", "cumprod", "addcmul", "matmul", "mm", "bmm", "mv", "dot", "einsum"}
    | {"addmm", "addmv", "addbmm", "baddbmm", "linear", "bilinear", "masked_fill", "masked_put"}
    | {"pad", "constant_pad_nd", "index_put", "scatter", "scatter_add", "scatter_reduce", "arange"}
    | {"index_add", "addr", "linalg_cross", "col2im"}
)
_INDEXING = frozenset(
    {"index", "index_put", "index_select", "gather", "scatter", "grouped_mm"}
    | {"index_copy", "index_add", "take"}
)


class TorchLowering(Importer):
    def __init__(
        self,
        traces: Mapping[str, KernelTrace],
        rows: int,
        noise: Mapping[str, Noise],
        place: str,
        *,
        sketches: bool = False,
    ) -> None:
        """The first mode's trace is the function that the reference computes."""
        super().__init__(rows, sketches=sketches)
        self.forks: list[Kernel] = []  # those that the reference does not run
        self._traces, self._noise, self._place = traces, noise, place
        self._base, steps = next(iter(traces)), merged(traces)
        self._numbers = {(mode, i): n for n, step in enumerate(steps) for mode, i in step.items()}
        self._formats: list[_Formats] = []  # by step
        self._operators: list[str] = []
        self._made: dict[Hashable, str] = {}  # the names of casts and choices
        self._by_mode: set[int] = set()  # the nodes that some modes round and others do not
        self._names: set[str] = set()  # of parameters and buffers
        self._constants: list[tuple[Kernel, list[Tensor]]] = []  # that meet the samples
        self._gradients: dict[str, str] = {}  # the value of each, by its name as an output
        due = self._gradients_by_step()
        for number, step in enumerate(steps):
            kernel = next(traces[mode].kernels[i] for mode, i in step.items())
            with blaming(partial(self._mistake, kernel)):
                self._add_step(number, step, kernel)
                for name in due[number]:
                    self._add_gradient(name, kernel)
        self._finish()

    def from_shapes(self) -> Iterator[tuple[object, Array]]:
        """A trace does not show where a number came from, so this gives all, by module and line."""
        costly: set[int] = set()
        for node in self.builder.nodes:
            if node.size >= (_LARGE if node.is_parameter else MAX_FOLDED) or costly & {*node.args}:
                costly.add(node.index)
        found = defaultdict(list)
        for kernel, tensors in self._constants:
            known = (np.unique(self.known(x)) for x in tensors if x.node.index not in costly)
            if (values := np.concatenate([np.array(kernel.numbers), *known])).size:
                found[kernel.module, kernel.line].append(values)
        for place in sorted(found):
            yield place, np.concatenate(found[place])

    def _gradients_by_step(self) -> Mapping[int, list[str]]:
        """Each is given out as soon as every mode has it, and so need not be held to the end."""
        due, traces = defaultdict[int, list[str]](list), self._traces.items()
        if any(kernel.backward for kernel in self._traces[self._base].kernels):
            for name in self._traces[self._base].outputs:
                if name != LOSS and all(name in x.outputs for _, x in traces):
                    due[max(self._numbers[m, x.outputs[name].kernel] for m, x in traces)] += [name]
        return due

    def _add_gradient(self, name: str, maker: Kernel) -> None:
        values = {mode: trace.outputs[name] for mode, trace in self._traces.items()}
        x, formats = self.values[self._operand(values, None)], dict(self._formats_of(values))
        for mode, value in values.items():
            if not value.casts:  # a kernel's results may differ in type, as a norm's do
                formats[mode] = declared_format(self._result_of({mode: value}).dtype)
        owner = name.removeprefix(GRADIENT).rpartition(".")[0]
        with self._layer(GRADIENT_LAYER, owner, formats, maker, name):
            y = self.builder.mark(self.builder.result(x.tensor), Trait.GRADIENT)
        self._gradients[name] = self._remember(name, y, x)

    def _finish(self) -> None:
        outputs = self._ports({mode: trace.outputs for mode, trace in self._traces.items()})
        inner = self._ports({mode: trace.module_outputs for mode, trace in self._traces.items()})
        if not any(is_float(self.values[value].dtype) for value in outputs.values()):
            hint = "digits are measured on floating-point values: return the scores too"
            raise UserError("the model has no floating-point output", place=self._place, hint=hint)
        tensors = {name: self.values[value].tensor for name, value in inner.items()}
        graph, self.levels = self.finish(outputs, tensors)
        self.graph = _with_names(graph)

    def _ports(self, values: Mapping[str, Mapping[str, Value]]) -> dict[str, str]:
        ports = {}
        for name, value in values[self._base].items():
            kernel = self._traces[self._base].kernels[value.kernel]
            result = kernel.results[value.result]
            if result and 0 not in result.shape and all(name in x for x in values.values()):
                each = {mode: own[name] for mode, own in values.items()}
                with blaming(partial(self._mistake, kernel)):
                    ports[name] = self._gradients.get(name) or self._port(each)
        return ports

    def _port(self, values: Mapping[str, Value]) -> str:
        """A parameter or a view that is returned needs a layer whose result it is."""
        name = self._operand(values, None)
        x = self.values[name]
        layer, is_parameter = self.builder.layers[x.tensor.node.layer], x.tensor.constant
        is_parameter = is_parameter and not x.tensor.node.layer
        if x.tensor.integer or not (is_parameter or layer.type == VIEW):
            return name
        with self._layer("to", layer.module, self._formats_of(values)):
            return self._remember(name, self.builder.result(x.tensor), x)

    def _formats_of(self, values: Mapping[str, Value]) -> _Formats:
        return {
            mode: x.casts[-1].format
            if x.casts
            else self._formats[self._numbers[mode, x.kernel]][mode]
            for mode, x in values.items()
        }

    def _add_step(self, number: int, step: Step, kernel: Kernel) -> None:
        kernels = {mode: self._traces[mode].kernels[i] for mode, i in step.items()}
        # Where only other modes run it, nothing reads its result, and so nothing need round it.
        formats = {m: kernels[m].format if m in step else FLOAT32 for m in self._traces}
        self._formats.append(formats)
        self._operators.append(kernel.operator)
        if kernel.operator in (INPUT, STORED):
            self._add_leaf(f"{number}:0", kernel, formats)
            return
        if self._base not in step:
            self.forks.append(kernel)
        first = len(self.builder.nodes)
        alike = zip(*(values_in((*k.arguments.values(),)) for k in kernels.values()), strict=True)
        values = [dict(zip(kernels, x, strict=True)) for x in alike]
        operands = [self.values[self._operand(x, (kernel.module, formats))].tensor for x in values]
        layer = self._layer(VIEW if kernel.is_view else kernel.kind, kernel.module, formats, kernel)
        with nullcontext() if kernel.view_of_parameter else layer:
            loaded = [*map(partial(self._loaded, kernel, formats), operands, values)]
            wide = frozenset(mode for mode in kernels if kernels[mode].wide_state)
            mixed = frozenset[str]().union(*(self._wider(kernel, formats, x) for x in values))
            made = self._lowered(kernel, loaded, [*map(self._result_of, values)], wide, mixed)
            stored = [
                (self._stored(y, x, kernel, wide) if y and x else None, x)
                for y, x in zip(made, kernel.results, strict=False)
            ]
        self._note_roundings(first)
        for position, (y, result) in enumerate(stored):
            if y and result and y.node.index in self._by_mode:
                self.values[f"{number}:{position}"] = TypedTensor(y, result.dtype)
            elif y and result:
                self.add_result(f"{number}:{position}", y, result.dtype)
        if any(y and not y.constant for y, _ in stored):
            # arange(batch) as an index only keeps each sample to itself.
            tensors = [
                x for x in operands if x.constant and not (x.integer and kernel.kind in _INDEXING)
            ]
            self._constants.append((kernel, [x for x in tensors if not self._is_stored(x)]))

    def _note_roundings(self, first: int) -> None:
        """Integers such as `arange(n, dtype=x.dtype).long()` differ by mode, so are not folded."""
        nodes, layers = self.builder.nodes[first:], self.builder.layers
        own = {node.layer for node in nodes}
        varied = {i for i in own if len({x.name for x in layers[i].formats.values()}) > 1}
        for node in nodes:
            if (node.op == "cast" and node.layer in varied) or not self._by_mode.isdisjoint(
                node.args
            ):
                self._by_mode.add(node.index)

    def _loaded(
        self, kernel: Kernel, formats: _Formats, x: Tensor, values: Mapping[str, Value]
    ) -> Tensor:
        """Under autocast, a norm of 16-bit values reads its float32 weights as they are."""
        if wider := self._wider(kernel, formats, values):
            return self.builder.cast(x, Role.PARAMETER if x.constant else Role.READ, skip=wider)
        return x

    def _wider(self, kernel: Kernel, formats: _Formats, values: Mapping[str, Value]) -> _ModeNames:
        """The modes in which a kernel takes this operand in a wider type than its own."""
        mixed = kernel.mixed and is_float(self._result_of(values).dtype)
        own = self._formats_of(values) if mixed else {}
        return frozenset(mode for mode in own if own[mode].bits > formats[mode].bits)

    def _is_stored(self, x: Tensor) -> bool:
        """Whether it has all the values of a parameter or buffer, and no others."""
        node = x.node
        while node.op in ("cast", "reshape", "transpose", "broadcast"):
            node = self.builder.nodes[node.args[0]]
        return node.is_parameter and node.attrs["name"] in self._names

    def _add_leaf(self, name: str, kernel: Kernel, formats: _Formats) -> None:
        own, (result,) = kernel.arguments["name"], kernel.results
        assert result
        if kernel.operator == STORED:
            if kernel.arguments["tensor"].is_meta:
                raise ValueError(f"'{own}' is on the meta device, and so has no values")
            stored = Stored.holding(as_array(kernel.arguments["tensor"]), own)
            self.add_constant(own or name, Constant.of(stored))
            self.values[name] = self.values.pop(own or name)
            self._names.add(own)
            node = self.values[name].tensor.node  # an optimiser works in the parameter's own type
            self.builder.nodes[node.index] = replace(node, attrs={**node.attrs, "formats": formats})
            return
        if own in (TARGETS, LOSS_SCALE):
            x = self.builder.given(own, result.shape, integer=not is_float(result.dtype))
            self.values[name] = TypedTensor(x, result.dtype)
            return
        self.add_input(own, result.shape, result.dtype, self._noise.get(own), formats)
        self.values[name] = self.values[own]
        if is_float(result.dtype) or not self.builder.layers[0].formats:
            self.builder.layers[0].formats = formats

    def _result_of(self, values: Mapping[str, Value]) -> Result:
        mode, value = next(iter(values.items()))
        result = self._traces[mode].kernels[value.kernel].results[value.result]
        assert result
        return result

    def _lowered(
        self,
        kernel: Kernel,
        operands: Sequence[Tensor],
        sources: Sequence[Result],
        wide: _ModeNames,
        mixed: _ModeNames,
    ) -> Sequence[Tensor | None]:
        if all(0 in x.shape for x in kernel.results if x):
            return [self.builder.literal(np.empty(x.held)) if x else None for x in kernel.results]
        pairs = zip(operands, sources, strict=True)
        given = (Complex.from_pairs(x) if source.is_complex else x for x, source in pairs)
        arguments = {
            name: with_values(x, lambda _: next(given)) for name, x in kernel.arguments.items()
        }
        first = next(filter(None, kernel.results))
        offered = {
            "call": Call(self.builder, first.dtype, len(kernel.results), self.known),
            "shape": first.shape,
            "shapes": [x and x.shape for x in kernel.results],
            "is_complex": first.is_complex,
            "layout": kernel.layout,
            "types": [x.dtype for x in sources],
            "wide": wide,
            "mixed": mixed,
        }
        return lowered(kernel, arguments, offered, any(x.is_complex for x in (first, *sources)))

    def _stored(self, y: Tensor, result: Result, kernel: Kernel, wide: _ModeNames) -> Tensor:
        if [n for n in y.shape if n != 1] != [n for n in result.held if n != 1]:
            raise ValueError(f"it gives the shape {list(y.shape)}, and PyTorch {list(result.held)}")
        if "only" in y.node.attrs and y.node.layer == self.builder.current:
            only, skip = y.node.attrs["only"], y.node.attrs["skip"]  # the operator's `stored_on`
            return self.builder.result(y.reshape(*result.held), only=only, skip=skip)
        y = y.reshape(*result.held)
        if kernel.is_view:
            return y
        if is_float(result.dtype):
            y = y.to_float()
            return self.builder.result(y, skip=wide) if wide else self.builder.result(y)
        wraps = kernel.kind in _WRAPPING
        return wrapped(converted(y, result.dtype), result.dtype) if wraps else truncate(y)

    def _operand(self, values: Mapping[str, Value], reader: tuple[str, _Formats] | None) -> str:
        """The name of what a kernel reads, given the value that it reads in each mode."""
        sources: dict[tuple[int, int], dict[str, Sequence[Cast]]] = {}
        for mode, value in values.items():
            casts = value.casts
            while reader and casts and _is_implied(casts[-1], reader[0], reader[1][mode]):
                casts = casts[:-1]
            sources.setdefault((self._numbers[mode, value.kernel], value.result), {})[mode] = casts
        (name, _), *others = ((self._cast(*x, casts), casts) for x, casts in sources.items())
        for other, modes in others:
            formats = self._formats_of(values)
            name = self._choice(frozenset(modes), other, name, formats, reader[0] if reader else "")
        return name

    def _cast(self, step: int, result: int, casts: Mapping[str, Sequence[Cast]]) -> str:
        name, formats = f"{step}:{result}", self._formats[step]
        if name not in self.values:
            raise ValueError(f"result {result} of {self._operators[step]} is not supported")
        for level in zip_longest(*casts.values()):
            given = {mode: cast for mode, cast in zip(casts, level, strict=True) if cast}
            formats = {**formats, **{mode: cast.format for mode, cast in given.items()}}
            key, x = (name, *given.items()), self.values[name]
            if key not in self._made:
                cast = next(iter(given.values()))
                with self._layer("to", cast.module, formats, cast):
                    self._remember(key, self.builder.result(x.tensor), x)
            name = self._made[key]
        return name

    def _choice(
        self, modes: frozenset[str], chosen: str, usual: str, formats: _Formats, module: str
    ) -> str:
        """The reference, and all modes but these, take the usual value."""
        if (key := (modes, chosen, usual)) not in self._made:
            first, second = self.values[chosen], self.values[usual]
            formats = {mode: formats.get(mode, FLOAT32) for mode in self._traces}
            with self._layer("by_dtype", module, formats):
                flag = self.builder.cast(self.builder.literal(0.0), Role.MODE, modes=modes)
                y = (flag > 0).select(first.tensor, second.tensor)
                self._remember(key, self.builder.result(y), second)
        return self._made[key]

    def _remember(self, key: Hashable, y: Tensor, like: TypedTensor) -> str:
        self._made[key] = name = f"made:{len(self.values)}"
        self.values[name] = replace(like, tensor=y)
        return name

    def _layer(
        self,
        kind: str,
        module: str,
        formats: _Formats,
        source: Kernel | Cast | None = None,
        name: str = "",
    ) -> AbstractContextManager[None]:
        """With no `name`, it gets its real one once the needless layers are gone."""
        own: dict[str, Any] = {"declared": formats.get(DECLARED), "formats": formats}
        if source:
            own |= {"line": source.line, "backward": source.backward or kind == GRADIENT_LAYER}
        return self.builder.layer(name or module or kind, kind, module=module, **own)

    def _mistake(self, kernel: Kernel, cause: str) -> UserError:
        where = f" in '{kernel.module}'" if kernel.module else ""
        return UserError(f"{kernel.operator}{where}: {cause}", place=kernel.line or self._place)


def _is_implied(cast: Cast, module: str, format: Format) -> bool:
    """Whether a layer's own reading rounds as much, so that the cast needs no layer."""
    return cast.format == format and (cast.of_parameter or cast.module == module)


def _with_names(graph: Graph) -> Graph:
    """A module's only layer has its path. Others are as `attn/matmul`, and then `attn/matmul_1`.

    Those of a backward pass are as `attn/backward/mm`.
    """
    sizes = Counter(x.module for x in graph.layers[1:] if not x.backward and x.type != VIEW)
    taken, counts, layers = {INPUT_LAYER, *sizes}, Counter[str](), [graph.layers[0]]
    for layer in graph.layers[1:]:
        kind = f"backward/{layer.type}" if layer.backward else layer.type
        name = stem = f"{layer.module}/{kind}".removeprefix("/")
        if layer.type == GRADIENT_LAYER:
            name = stem = layer.name
        while name in taken:
            counts[stem] += 1
            name = f"{stem}_{counts[stem]}"
        taken.add(name)
        alone = sizes[layer.module] == 1 and layer.module not in ("", INPUT_LAYER)
        alone = alone and not layer.backward and layer.type != VIEW
        layers.append(replace(layer, name=layer.module if alone else name))
    return replace(graph, layers=tuple(layers))
