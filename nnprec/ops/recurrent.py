"""Recurrent cells, and the loop over a sequence.

A cell takes the step's input and the last hidden state, each already times its weights, the last
state, and its kernels' `Stores`. `order` says where each gate is in those products, by default as
in PyTorch.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from nnprec.graph.tensor import Tensor, concat, dot
from nnprec.limits import MAX_RECURRENT_STEPS
from nnprec.ops.activations import sigmoid, tanh
from nnprec.ops.indexing import along

_SKETCHED_FROM = 16  # steps

State = Sequence[Tensor]  # the hidden state comes first
Map = Callable[[Tensor], Tensor]


def unchanged(x: Tensor) -> Tensor:
    return x


@dataclass(frozen=True)
class Stores:
    """What rounds a value between two steps. A fused kernel stores only the state."""

    state: Map = unchanged  # which one step in time hands to the next
    gate: Map = unchanged  # a value that unfused kernels would pass on
    memory: Map = unchanged  # one of those that has the state's type


Cell = Callable[[Tensor, Tensor, State, Stores], State]


def plain_cell(activation: Map, x: Tensor, h: Tensor, _: State, stores: Stores) -> State:
    return [activation(stores.gate(x + h))]


def lstm_cell(
    x: Tensor,
    h: Tensor,
    state: State,
    stores: Stores,
    *,
    functions: Sequence[Map] = (sigmoid, tanh, tanh),
    order: Sequence[int] = range(4),
    peepholes: Sequence[Tensor] | None = None,
    coupled: bool = False,
) -> State:
    """Through its peephole a gate also sees the memory. `coupled` forgets as much as enters."""
    (gate, squash, output), store, keep = functions, stores.gate, stores.memory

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
    stores: Stores,
    *,
    functions: Sequence[Map] = (sigmoid, tanh),
    order: Sequence[int] = range(3),
    after_reset: Map | None = None,
) -> State:
    """The reset gate acts after the weights, unless h leaves that part to `after_reset`."""
    (gate, squash), store, keep = functions, stores.gate, stores.memory
    width = state[0].shape[-1]
    # The two gates come first, in either order, and go through each step side by side.
    pair, rest = slice(2 * width), slice(2 * width, None)
    total = along(x, -1, pair) + (h if after_reset else along(h, -1, pair))
    reset, update = _gates(store(gate(store(total))), order[:2])
    recalled = after_reset(reset * state[0]) if after_reset else reset * along(h, -1, rest)
    new = store(squash(store(along(x, -1, rest) + store(recalled))))
    return [keep(keep(state[0] - new) * update) + new]


def dense_step(weight: Tensor, bias: Tensor | None) -> Map:
    """A dense layer for all the steps, which share one rounding of its weights."""
    matrix = weight.builder.operand(weight.mT, -2)
    row = bias and weight.builder.load(bias).with_rank(2)
    return lambda x: dot(x.builder.operand(x, -1), matrix, row)


def scan(
    cell: Cell,
    recall: Map,
    inputs: Tensor,
    state: State,
    stores: Stores,
    *,
    reverse: bool = False,
    project: Map | None = None,
    lengths: Tensor | None = None,
) -> tuple[Tensor, State]:
    """One direction of one layer, along the first axis: each hidden state, and the last state.

    The inputs are already times their weights, and `recall` multiplies a hidden state by its own.
    Past a sample's length its state stands still, and its steps give zeros.
    """
    builder, (count, rows, width) = inputs.builder, inputs.shape
    builder.recurrent_steps += count
    if builder.recurrent_steps > MAX_RECURRENT_STEPS:
        limit = f"the limit of {MAX_RECURRENT_STEPS:,}, in all layers and directions"
        raise ValueError(f"{builder.recurrent_steps:,} recurrent steps are past {limit}")
    if builder.sketches and count > _SKETCHED_FROM:
        inputs = inputs.sum(0)  # one step for all, which mixes the same rows
    times, hidden = range(inputs.shape[0]), {}
    flat = inputs.reshape(len(times) * rows, width)
    with builder.sharing_numbers():
        for time in reversed(times) if reverse else times:
            x = flat[time * rows : (time + 1) * rows]
            made = cell(x, stores.gate(recall(state[0])), state, stores)
            following = [stores.state(part) for part in made]
            if project:
                following[0] = stores.state(project(following[0]))
            y = following[0]
            if lengths is not None:
                within = lengths > time
                following = [within.select(*pair) for pair in zip(following, state, strict=True)]
                y = within.select(y, 0.0)
            state, hidden[time] = following, y
    every = concat([hidden[time] for time in times], 0).reshape(len(times), *state[0].shape)
    return every.broadcast_to((count, *state[0].shape)), state


def _gates(x: Tensor, order: Sequence[int]) -> list[Tensor]:
    width = x.shape[-1] // len(order)
    return [along(x, -1, slice(i * width, (i + 1) * width)) for i in order]
