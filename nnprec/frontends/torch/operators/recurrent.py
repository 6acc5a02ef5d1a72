"""nn.RNN, nn.LSTM and nn.GRU, and the cells of the last two, each as one layer.

A fused kernel rounds only the state. cuDNN has one for each network. On a CPU only the LSTM has
one, in oneDNN. Otherwise every product, sum and activation is a kernel that rounds its result.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from nnprec.frontends.torch.operators.registry import (
    TF32_PRODUCTS,
    cpu_with_onednn,
    kernel_has,
    operator,
    stored_on,
)
from nnprec.graph.nodes import Role
from nnprec.graph.tensor import Tensor, concat
from nnprec.ops import activations, recurrent
from nnprec.ops.indexing import entry
from nnprec.ops.linear import dense
from nnprec.ops.recurrent import Cell, Map, State, Stores
from nnprec.precision.modes import CPU, CUDA, WITH_TF32, on

_Targets = frozenset[str]


def _network(
    cell: Cell,
    x: Tensor,
    first: Tensor | State,
    parameters: Sequence[Tensor],
    has_biases: bool,
    depth: int,
    dropout: float,
    training: bool,
    bidirectional: bool,
    batch_first: bool,
    *,
    wide: _Targets,
) -> list[Tensor]:
    if dropout and training:
        raise ValueError("its dropout is random even in eval()")
    kernel_has(x, TF32_PRODUCTS, *on(WITH_TF32, "float32"))
    first, directions = _loaded(first, wide), [False, True] if bidirectional else [False]
    time_axis, count = 1 if batch_first else 0, len(parameters) // (depth * len(directions))
    x = x.moveaxis(time_axis, 0)
    in_onednn = cell is recurrent.lstm_cell and count % 2 == 0  # it has no projections
    stores = _stores(frozenset({CUDA, *(cpu_with_onednn() if in_onednn else ())}), wide)

    last: list[State] = []
    for _ in range(depth):
        halves = []
        for reverse in directions:
            i = len(last)
            w_input, w_state, *rest = parameters[i * count : (i + 1) * count]
            b_input, b_state = (rest.pop(0), rest.pop(0)) if has_biases else (None, None)
            recall = recurrent.dense_step(w_state, b_state)
            project = recurrent.dense_step(rest[0], None) if rest else None
            inputs = stores.gate(dense(x, w_input, b_input))
            state = [entry(part, i) for part in first]
            y, end = recurrent.scan(
                cell, recall, inputs, state, stores, reverse=reverse, project=project
            )
            halves.append(y)
            last.append([part.reshape(1, *part.shape) for part in end])
        x = concat(halves, -1)
    return [x.moveaxis(0, time_axis), *(concat(s, 0) for s in zip(*last, strict=True))]


@operator()
def mkldnn_rnn_layer(*arguments: Any) -> list[Tensor]:
    """One direction of one layer of an LSTM, with time first. Its workspace is left empty."""
    x, w_input, w_state, b_input, b_state, *state, reverse, _, _, _, _, has_biases = arguments[:13]
    inputs = dense(x, w_input, summed_biases(b_input, b_state) if has_biases else None)
    first = [part.reshape(x.shape[1], -1) for part in state]
    recall, stores = recurrent.dense_step(w_state, None), Stores(state=_store(frozenset()))
    y, last = recurrent.scan(recurrent.lstm_cell, recall, inputs, first, stores, reverse=reverse)
    return [y, *last, x.builder.literal(np.empty(0), integer=True)]


def summed_biases(b_input: Tensor, b_state: Tensor) -> Tensor:
    """oneDNN takes one bias."""
    return stored_on(CPU)(b_input + b_state)


def _lone_cell(
    cell: Cell,
    x: Tensor,
    given: Tensor | State,
    w_input: Tensor,
    w_state: Tensor,
    b_input: Tensor | None,
    b_state: Tensor | None,
    *,
    wide: _Targets,
) -> State:
    """CUDA stores the two products, and has one kernel for the rest."""
    state = _loaded(given, wide)
    products = dense(x, w_input, b_input), dense(state[0], w_state, b_state)
    x, h = map(_store(frozenset()), products)
    return cell(x, h, state, _stores(frozenset({CUDA}), wide))


def _loaded(state: Tensor | State, wide: _Targets) -> State:
    parts = [state] if isinstance(state, Tensor) else state
    return [x.builder.cast(x, Role.READ, skip=wide) if wide else x for x in parts]


def _stores(fused: _Targets, wide: _Targets) -> Stores:
    return Stores(state=_store(wide), gate=_store(fused), memory=_store(fused | wide))


def _store(skip: _Targets) -> Map:
    return lambda x: x.builder.cast(x, Role.RESULT, skip=skip)


operator("lstm.input")(partial(_network, recurrent.lstm_cell))
operator("gru.input")(partial(_network, recurrent.gru_cell))
operator("lstm_cell")(partial(_lone_cell, recurrent.lstm_cell))
operator("gru_cell")(partial(_lone_cell, recurrent.gru_cell))
for _activation in (activations.tanh, activations.relu):
    _cell = partial(recurrent.plain_cell, _activation)
    operator(f"rnn_{_activation.__name__}.input")(partial(_network, _cell))
