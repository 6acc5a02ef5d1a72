"""LSTM, GRU and RNN. Each is one kernel, which stores nothing but its state after each step."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

from nnprec.frontends.onnx.operators.elementwise import activation_named
from nnprec.frontends.onnx.operators.registry import Floats, Names, operator
from nnprec.frontends.shared.registry import choose
from nnprec.graph.nodes import Role
from nnprec.graph.tensor import Tensor
from nnprec.ops import elementwise, recurrent
from nnprec.ops.indexing import entry, from_start, stack
from nnprec.ops.linear import dense
from nnprec.ops.recurrent import Cell, Map, Stores, dense_step, unchanged

_REVERSED = {"forward": [False], "reverse": [True], "bidirectional": [False, True]}


@dataclass(frozen=True)
class _Direction:
    index: int
    functions: Sequence[Map]
    weight: Tensor  # of the hidden state
    bias: Tensor | None

    def product(self, rows: slice = slice(None)) -> Map:
        return dense_step(self.weight[rows], None if self.bias is None else self.bias[rows])


@operator()
def RNN(
    x: Tensor,
    w: Tensor,
    r: Tensor,
    b: Tensor | None = None,
    sequence_lens: Tensor | None = None,
    initial_h: Tensor | None = None,
    *,
    activations: Names = (),
    activation_alpha: Floats = (),
    activation_beta: Floats = (),
    clip: float | None = None,
    direction: str = "forward",
    hidden_size: int = 0,
    layout: int = 0,
) -> list[Tensor]:
    def cell(own: _Direction) -> tuple[Cell, Map]:
        return partial(recurrent.plain_cell, _clipped(own.functions[0], clip)), own.product()

    functions = _functions(["Tanh"], activations, activation_alpha, activation_beta, direction)
    return _network(cell, functions, x, w, r, b, sequence_lens, [initial_h], direction, layout)


@operator()
def GRU(
    x: Tensor,
    w: Tensor,
    r: Tensor,
    b: Tensor | None = None,
    sequence_lens: Tensor | None = None,
    initial_h: Tensor | None = None,
    *,
    activations: Names = (),
    activation_alpha: Floats = (),
    activation_beta: Floats = (),
    clip: float | None = None,
    direction: str = "forward",
    hidden_size: int = 0,
    layout: int = 0,
    linear_before_reset: int = 0,
) -> list[Tensor]:
    def cell(own: _Direction) -> tuple[Cell, Map]:
        gate, candidate = (_clipped(function, clip) for function in own.functions)
        gru = partial(recurrent.gru_cell, functions=(gate, candidate), order=(1, 0, 2))
        if linear_before_reset:
            return gru, own.product()
        gates = 2 * r.shape[-1]
        return partial(gru, after_reset=own.product(slice(gates, None))), own.product(slice(gates))

    usual = ["Sigmoid", "Tanh"]
    functions = _functions(usual, activations, activation_alpha, activation_beta, direction)
    return _network(cell, functions, x, w, r, b, sequence_lens, [initial_h], direction, layout)


@operator()
def LSTM(
    x: Tensor,
    w: Tensor,
    r: Tensor,
    b: Tensor | None = None,
    sequence_lens: Tensor | None = None,
    initial_h: Tensor | None = None,
    initial_c: Tensor | None = None,
    p: Tensor | None = None,
    *,
    activations: Names = (),
    activation_alpha: Floats = (),
    activation_beta: Floats = (),
    clip: float | None = None,
    direction: str = "forward",
    hidden_size: int = 0,
    input_forget: int = 0,
    layout: int = 0,
    operand: Map = unchanged,  # ours: what becomes of a value on its way into a product
) -> list[Tensor]:
    def cell(own: _Direction) -> tuple[Cell, Map]:
        gate, candidate, output = own.functions
        # ONNX has the gates as entry, release, forget, candidate, and their peepholes likewise.
        rows = None if p is None else entry(p, own.index).reshape(3, -1)
        lstm = partial(
            recurrent.lstm_cell,
            functions=(_clipped(gate, clip), _clipped(candidate, clip), output),
            order=(0, 2, 3, 1),
            peepholes=None if rows is None else [entry(rows, i) for i in (0, 2, 1)],
            coupled=bool(input_forget),
        )
        product = own.product()
        return lstm, lambda h: product(operand(h))

    usual, first = ["Sigmoid", "Tanh", "Tanh"], [initial_h, initial_c]
    functions = _functions(usual, activations, activation_alpha, activation_beta, direction)
    return _network(cell, functions, operand(x), w, r, b, sequence_lens, first, direction, layout)


def _network(
    cell: Callable[[_Direction], tuple[Cell, Map]],
    functions: Sequence[Sequence[Map]],
    x: Tensor,
    w: Tensor,
    r: Tensor,
    b: Tensor | None,
    lengths: Tensor | None,
    first: Sequence[Tensor | None],
    direction: str,
    layout: int,
) -> list[Tensor]:
    """Every step's hidden state, and then each part of the last state."""
    batch_axis, count = 0 if layout else 1, len(functions)
    if (x.ndim, w.ndim, r.ndim, w.shape[0], r.shape[0]) != (3, 3, 3, count, count):
        shapes = [list(each.shape) for each in (x, w, r)]
        raise ValueError(f"the shapes {shapes} do not fit a {direction} network")
    x = x.moveaxis(batch_axis, 1)
    zeros = x.builder.literal(0.0).broadcast_to((x.shape[1], r.shape[-1]))
    if lengths is not None:
        lengths = from_start(lengths, x.shape[0] + 1).reshape(x.shape[1], 1)
    stores, results = Stores(state=partial(x.builder.cast, role=Role.RESULT)), []
    for i, reverse in enumerate(_REVERSED[direction]):
        biases = [None if b is None else entry(entry(b, i).reshape(2, -1), j) for j in (0, 1)]
        y, last = recurrent.scan(
            *cell(_Direction(i, functions[i], entry(r, i), biases[1])),
            dense(x, entry(w, i), biases[0]),
            [zeros if s is None else entry(s.moveaxis(batch_axis, 1), i) for s in first],
            stores,
            reverse=reverse,
            lengths=lengths,
        )
        if lengths is not None:  # ONNX Runtime gives an empty sequence no state
            last = [(lengths > 0).select(each, 0.0) for each in last]
        results.append([y, *last])
    y, *last = map(stack, zip(*results, strict=True))
    y = y.transpose(2, 1, 0, 3) if layout else y.moveaxis(0, 1)
    return [y, *(each.moveaxis(1, batch_axis) for each in last)]


def _functions(
    usual: Names, names: Names, alphas: Floats, betas: Floats, direction: str
) -> list[list[Map]]:
    """Each direction's activations. They take their constants in turn."""
    count = len(_REVERSED[choose("direction", direction, *_REVERSED)])
    names, constants = names or [*usual] * count, {"alpha": [*alphas], "beta": [*betas]}
    if len(names) < len(usual) * count:
        raise ValueError(f"it needs {len(usual) * count} activations, and has {len(names)}")
    functions = (activation_named(name, constants) for name in names)
    return [[next(functions) for _ in usual] for _ in range(count)]


def _clipped(function: Map, limit: float | None) -> Map:
    return function if limit is None else lambda x: function(elementwise.clip(x, -limit, limit))
