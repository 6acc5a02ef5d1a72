"""Recurrent cells, and the loop over a sequence.

A cell takes the step's input and the last hidden state, each already times its weights, and the
last state. `store` is applied wherever unfused kernels would store a value between them, and
`keep`, if given, where that value has the state's type.
`order` says where each gate is in those products, by default as in PyTorch.
"""

from collections.abc import Callable, Sequence

from nnprec.graph.tensor import Tensor, concat, dot
from nnprec.ops.activations import sigmoid, tanh
from nnprec.ops.indexing import along, entry

State = Sequence[Tensor]  # the hidden state comes first
Store = Callable[[Tensor], Tensor]
Cell = Callable[..., State]


def plain_cell(
    activation: Store, x: Tensor, h: Tensor, _: State, store: Store, keep: Store | None = None
) -> State:
    return [activation(store(x + h))]


def lstm_cell(
    x: Tensor,
    h: Tensor,
    state: State,
    store: Store,
    keep: Store | None = None,
    *,
    functions: Sequence[Store] = (sigmoid, tanh, tanh),
    order: Sequence[int] = range(4),
    peepholes: Sequence[Tensor] | None = None,
    coupled: bool = False,
) -> State:
    """Through its peephole a gate also sees the memory. `coupled` forgets as much as enters."""
    (gate, squash, output), keep = functions, keep or store

    def opened(which: int, total: Tensor, memory: Tensor) -> Tensor:
        return store(gate(total + peepholes[which] * memory if peepholes else total))

    enter, forget, candidate, release = _gates(store(x + h), order)
    enter = opened(0, enter, state[1])
    forget = 1.0 - enter if coupled else opened(1, forget, state[1])
    memory = keep(keep(forget * state[1]) + store(enter * store(squash(candidate))))
    return [opened(2, release, memory) * keep(output(memory)), memory]


def gru_cell(
    x: Tensor,
    h: Tensor,
    state: State,
    store: Store,
    keep: Store | None = None,
    *,
    functions: Sequence[Store] = (sigmoid, tanh),
    order: Sequence[int] = range(3),
    after_reset: Store | None = None,
) -> State:
    """The reset gate acts after the weights, unless h leaves that part to `after_reset`."""
    (gate, squash), keep = functions, keep or store
    from_input, from_state = _gates(x, order), _gates(h, order[:2] if after_reset else order)
    reset, update = (store(gate(store(from_input[i] + from_state[i]))) for i in (0, 1))
    recalled = after_reset(reset * state[0]) if after_reset else reset * from_state[2]
    new = store(squash(store(from_input[2] + store(recalled))))
    return [keep(keep(state[0] - new) * update) + new]


def dense_step(weight: Tensor, bias: Tensor | None) -> Store:
    """A dense layer for all the steps, which share one rounding of its weights."""
    matrix = weight.builder.operand(weight.mT, -2)
    return lambda x: dot(x.builder.operand(x, -1), matrix, bias)


def scan(
    step: Callable[[Tensor, State], State],
    inputs: Tensor,
    state: State,
    *,
    reverse: bool = False,
    lengths: Tensor | None = None,
) -> tuple[Tensor, State]:
    """Along the first axis: each step's hidden state, and the last state.

    Past a sample's length its state stands still, and its steps give zeros.
    """
    hidden = {}
    for time in range(inputs.shape[0])[:: -1 if reverse else 1]:
        following = step(entry(inputs, time), state)
        y = following[0]
        if lengths is not None:
            within = lengths > time
            following = [within.select(*pair) for pair in zip(following, state, strict=True)]
            y = within.select(y, 0.0)
        state, hidden[time] = following, y.reshape(1, *y.shape)
    return concat([hidden[time] for time in sorted(hidden)], 0), state


def _gates(x: Tensor, order: Sequence[int]) -> list[Tensor]:
    width = x.shape[-1] // len(order)
    return [along(x, -1, slice(i * width, (i + 1) * width)) for i in order]
