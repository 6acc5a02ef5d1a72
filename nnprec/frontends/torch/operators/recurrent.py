"""nn.RNN, nn.LSTM and nn.GRU, each as one layer. PyTorch splits the lone cells into their kernels.

A fused kernel rounds only the state. cuDNN has one for each, which CUDA's autocast stands for. On a
CPU only the LSTM has one, in oneDNN, and most processors lack it for float16. Otherwise every
product, sum and activation is a kernel that rounds its result.
"""

from collections.abc import Sequence
from functools import partial

from nnprec.frontends.torch.operators.registry import operator
from nnprec.graph.nodes import Role
from nnprec.graph.tensor import Tensor, concat
from nnprec.ops import activations, recurrent
from nnprec.ops.linear import dense
from nnprec.ops.recurrent import Cell, State, Store
from nnprec.precision.keys import AUTOCAST
from nnprec.precision.modes import ON_CPU

_CUDNN = frozenset(AUTOCAST)
_CPU_AUTOCAST = frozenset(mode + ON_CPU for mode in AUTOCAST)


def _network(
    cell: Cell,
    fused_in: frozenset[str],
    wide_in: frozenset[str],
    x: Tensor,
    first: Tensor | State,
    parameters: Sequence[Tensor],
    has_biases: bool,
    depth: int,
    dropout: float,
    training: bool,
    bidirectional: bool,
    batch_first: bool,
) -> list[Tensor]:
    """In the modes `wide_in`, the state stays in float32."""
    if dropout and training:
        raise ValueError("its dropout is random even in eval()")
    store, keep = (partial(x.builder.cast, role=Role.RESULT, skip=m) for m in (fused_in, wide_in))
    first, directions = [first] if isinstance(first, Tensor) else first, 1 + bidirectional
    x, count = x.moveaxis(int(batch_first), 0), len(parameters) // (depth * directions)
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
                partial(_step, cell, products, store, keep),
                store(dense(x, w_input, b_input)),
                [each[i : i + 1].reshape(*each.shape[1:]) for each in first],
                reverse=reverse,
            )
            halves.append(y)
            last.append([each.reshape(1, *each.shape) for each in state])
        x = concat(halves, -1)
    return [x.moveaxis(0, int(batch_first)), *(concat(s, 0) for s in zip(*last, strict=True))]


def _step(
    cell: Cell, products: Sequence[Store], store: Store, keep: Store, x: Tensor, state: State
) -> State:
    """A second product projects an LSTM's hidden state."""
    hidden, *others = map(keep, cell(x, store(products[0](state[0])), state, store))
    return [keep(products[1](hidden)) if products[1:] else hidden, *others]


_NEVER = frozenset[str]()
_ONEDNN = frozenset({"bfloat16", "autocast-bfloat16" + ON_CPU})
operator("lstm.input")(partial(_network, recurrent.lstm_cell, _CUDNN | _ONEDNN, _NEVER))
operator("gru.input")(partial(_network, recurrent.gru_cell, _CUDNN, _CPU_AUTOCAST))
for _activation in (activations.tanh, activations.relu):
    _cell = partial(recurrent.plain_cell, _activation)
    operator(f"rnn_{_activation.__name__}.input")(partial(_network, _cell, _CUDNN, _NEVER))
