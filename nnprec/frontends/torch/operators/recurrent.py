"""nn.RNN, nn.LSTM and nn.GRU, and the cells of the last two, each as one layer.

A fused kernel rounds only the state. cuDNN has one for each network. On a CPU only the LSTM has
one, in oneDNN. Otherwise every product, sum and activation is a kernel that rounds its result.
"""

from collections.abc import Sequence
from functools import partial

from nnprec.frontends.torch.operators.devices import TF32_PRODUCTS, cpu_with_onednn, kernel_has
from nnprec.frontends.torch.operators.registry import operator
from nnprec.graph.nodes import Role
from nnprec.graph.tensor import Tensor, concat
from nnprec.ops import activations, recurrent
from nnprec.ops.linear import dense
from nnprec.ops.recurrent import Cell, State, Store
from nnprec.precision.modes import CUDA, WITH_TF32, on

Targets = frozenset[str]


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
    wide: Targets,
) -> list[Tensor]:
    if dropout and training:
        raise ValueError("its dropout is random even in eval()")
    kernel_has(x, TF32_PRODUCTS, *on(WITH_TF32, "float32"))
    first, directions = _loaded(first, wide), 1 + bidirectional
    x, count = x.moveaxis(int(batch_first), 0), len(parameters) // (depth * directions)
    in_onednn = cell is recurrent.lstm_cell and count % 2 == 0  # it has no projections
    fused = frozenset({CUDA, *(cpu_with_onednn() if in_onednn else ())})
    store, keep, carry = map(_store, (fused, fused | wide, wide))

    def step(products: Sequence[Store], x: Tensor, state: State) -> State:
        """A second product projects an LSTM's hidden state."""
        hidden, *others = map(carry, cell(x, store(products[0](state[0])), state, store, keep))
        return [carry(products[1](hidden)) if products[1:] else hidden, *others]

    last: list[State] = []
    for _ in range(depth):
        halves = []
        for reverse in (False, True)[:directions]:
            i = len(last)
            w_input, w_state, *rest = parameters[i * count : (i + 1) * count]
            b_input, b_state = (rest.pop(0), rest.pop(0)) if has_biases else (None, None)
            products = [recurrent.dense_step(w_state, b_state)]
            products += [recurrent.dense_step(projection, None) for projection in rest]
            y, state = recurrent.scan(
                partial(step, products),
                store(dense(x, w_input, b_input)),
                [each[i : i + 1].reshape(*each.shape[1:]) for each in first],
                reverse=reverse,
            )
            halves.append(y)
            last.append([each.reshape(1, *each.shape) for each in state])
        x = concat(halves, -1)
    return [x.moveaxis(0, int(batch_first)), *(concat(s, 0) for s in zip(*last, strict=True))]


def _lone_cell(
    cell: Cell,
    x: Tensor,
    given: Tensor | State,
    w_input: Tensor,
    w_state: Tensor,
    b_input: Tensor | None,
    b_state: Tensor | None,
    *,
    wide: Targets,
) -> State:
    """CUDA stores the two products, and has one kernel for the rest."""
    state, fused = _loaded(given, wide), frozenset({CUDA})
    products = dense(x, w_input, b_input), dense(state[0], w_state, b_state)
    return cell(*map(_store(frozenset()), products), state, _store(fused), _store(fused | wide))


def _loaded(state: Tensor | State, wide: Targets) -> State:
    parts = [state] if isinstance(state, Tensor) else state
    return [x.builder.cast(x, Role.READ, skip=wide) if wide else x for x in parts]


def _store(skip: Targets) -> Store:
    return lambda x: x.builder.cast(x, Role.RESULT, skip=skip)


operator("lstm.input")(partial(_network, recurrent.lstm_cell))
operator("gru.input")(partial(_network, recurrent.gru_cell))
operator("lstm_cell")(partial(_lone_cell, recurrent.lstm_cell))
operator("gru_cell")(partial(_lone_cell, recurrent.gru_cell))
for _activation in (activations.tanh, activations.relu):
    _cell = partial(recurrent.plain_cell, _activation)
    operator(f"rnn_{_activation.__name__}.input")(partial(_network, _cell))
