"""The backward kernel of oneDNN's LSTM. Other recurrent layers are differentiated step by step."""

from typing import Any

from nnprec.frontends.torch.operators.recurrent import summed_biases
from nnprec.frontends.torch.operators.registry import operator, stored_on
from nnprec.graph.tensor import Tensor, concat
from nnprec.ops.activations import sigmoid, tanh
from nnprec.ops.elementwise import plus
from nnprec.ops.indexing import entry, split, stack
from nnprec.ops.linear import dense, matmul
from nnprec.ops.recurrent import dense_step
from nnprec.precision.modes import CPU, CUDA


@operator()
def mkldnn_rnn_layer_backward(*arguments: Any) -> list[Tensor]:
    """Of x, the two weights, the two biases, and the first hidden state and memory.

    The kernel reads the gates and memories from a workspace, which has the layer's type. Here they
    are found again from the hidden states.
    """
    x, w_input, w_state, b_input, b_state, hidden, memory, y, _, _, *rest = arguments
    of_y, of_hidden, of_memory, reverse, _, _, _, has_biases, *_ = rest
    store, times = stored_on(CPU, CUDA), range(x.shape[0])[:: -1 if reverse else 1]
    first = hidden.reshape(1, *y.shape[1:])
    earlier = concat([y[1:], first] if reverse else [first, y[:-1]], 0)
    bias = summed_biases(b_input, b_state) if has_biases else None
    totals = split(dense(x, w_input, bias) + dense(earlier, w_state), [y.shape[-1]] * 4, -1)
    gates = [f(total) for f, total in zip((sigmoid, sigmoid, tanh, sigmoid), totals, strict=True)]
    memories = [memory]
    for time in times:
        enter, forget, candidate = (entry(gate, time) for gate in gates[:3])
        memories.append(store(forget * memories[-1] + enter * candidate))

    gates, recall, by_time = [*map(store, gates)], dense_step(w_state.mT, None), {}
    zeros = x.builder.literal(0.0).broadcast_to(y.shape[1:])
    of_hidden, of_memory = of_hidden or zeros, of_memory or zeros
    for time in reversed(times):
        of_hidden = plus(of_hidden, of_y and entry(of_y, time))
        now = [entry(gate, time) for gate in gates]
        of_totals, of_memory = _through_cell(
            of_hidden, of_memory, now, memories.pop(), memories[-1]
        )
        by_time[time] = store(of_totals)
        of_hidden = recall(by_time[time])

    of_totals = stack([by_time[time] for time in sorted(times)])
    rows, inputs, states = (each.reshape(-1, each.shape[-1]) for each in (of_totals, x, earlier))
    of_weights, of_bias = [matmul(rows.mT, inputs), matmul(rows.mT, states)], rows.sum(0)
    return [matmul(of_totals, w_input), *of_weights, of_bias, of_bias, of_hidden, of_memory]


def _through_cell(
    of_hidden: Tensor, of_memory: Tensor, gates: list[Tensor], memory: Tensor, before: Tensor
) -> tuple[Tensor, Tensor]:
    """The gradients of the gates' totals, and of the memory one step before."""
    (enter, forget, candidate, release), squashed = gates, tanh(memory)
    of_memory = of_memory + of_hidden * release * (1.0 - squashed * squashed)
    of_totals = [
        of_memory * candidate * (enter * (1.0 - enter)),
        of_memory * before * (forget * (1.0 - forget)),
        of_memory * enter * (1.0 - candidate * candidate),
        of_hidden * squashed * (release * (1.0 - release)),
    ]
    return concat([x.with_rank(2) for x in of_totals], -1), of_memory * forget
