"""Recurrent cells, with their gates in PyTorch's order, and the loop over a sequence.

A cell takes the step's input and the last hidden state, each already times its weights, and the
last state. `store` is applied wherever unfused kernels would store a value between them.
"""

from collections.abc import Callable, Sequence

from nnprec.graph.tensor import Tensor, concat, dot
from nnprec.ops.activations import sigmoid, tanh
from nnprec.ops.indexing import along

State = Sequence[Tensor]  # the hidden state comes first
Store = Callable[[Tensor], Tensor]
Cell = Callable[[Tensor, Tensor, State, Store], State]


def plain_cell(activation: Store, x: Tensor, h: Tensor, _: State, store: Store) -> State:
    return [activation(store(x + h))]


def lstm_cell(x: Tensor, h: Tensor, state: State, store: Store) -> State:
    entry, forget, candidate, release = _gates(store(x + h), 4)
    entry, forget, release = (store(sigmoid(gate)) for gate in (entry, forget, release))
    memory = store(store(forget * state[1]) + store(entry * store(tanh(candidate))))
    return [release * store(tanh(memory)), memory]


def gru_cell(x: Tensor, h: Tensor, state: State, store: Store) -> State:
    """The reset gate acts after the weights."""
    from_input, from_state = _gates(x, 3), _gates(h, 3)
    reset, update = (store(sigmoid(store(from_input[i] + from_state[i]))) for i in (0, 1))
    new = store(tanh(store(from_input[2] + store(reset * from_state[2]))))
    return [store(store(state[0] - new) * update) + new]


def dense_step(weight: Tensor, bias: Tensor | None) -> Store:
    """A dense layer for all the steps, which share one rounding of its weights."""
    matrix = weight.builder.operand(weight.mT, -2)
    return lambda x: dot(x.builder.operand(x, -1), matrix, bias)


def scan(
    step: Callable[[Tensor, State], State], inputs: Tensor, state: State, *, reverse: bool = False
) -> tuple[Tensor, State]:
    """Along the first axis: each step's hidden state, and the last state."""
    hidden = {}
    for time in range(inputs.shape[0])[:: -1 if reverse else 1]:
        state = step(inputs[time : time + 1].reshape(*inputs.shape[1:]), state)
        hidden[time] = state[0].reshape(1, *state[0].shape)
    return concat([hidden[time] for time in sorted(hidden)], 0), state


def _gates(x: Tensor, count: int) -> list[Tensor]:
    width = x.shape[-1] // count
    return [along(x, -1, slice(i * width, (i + 1) * width)) for i in range(count)]
