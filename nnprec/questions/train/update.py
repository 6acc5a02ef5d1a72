"""An optimiser's rule as an elementwise graph, so that its steps round like any others."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from fractions import Fraction

import numpy as np

from nnprec.graph.builder import Builder
from nnprec.graph.tensor import Tensor
from nnprec.numerics.arrays import Array
from nnprec.numerics.draws import stream_key
from nnprec.precision.keys import Precision
from nnprec.questions.train.objective import Objective
from nnprec.questions.train.problem import Weights
from nnprec.questions.train.runner import Runner, stand_in

# From the gradient, the state and this step's numbers: the weight's fall, and the new state.
Rule = Callable[[Tensor, Sequence[Tensor], Sequence[Tensor]], tuple[Tensor, Sequence[Tensor]]]
State = Mapping[str, Sequence[Array]]


@dataclass(frozen=True)
class Moved:
    weights: Weights
    state: State
    falls: Weights  # what was subtracted from each weight, before the result was rounded


class Update:
    """One kernel for each parameter. It stores weights and state in the master format."""

    def __init__(self, objective: Objective, rule: Rule, states: int, numbers: int = 0) -> None:
        self.states = states
        self._kernels = {
            name: _Kernel(objective, name, rule, states, numbers) for name in objective.master
        }

    def at_rest(self, weights: Weights) -> State:
        return {name: [np.zeros_like(value)] * self.states for name, value in weights.items()}

    def __call__(
        self, weights: Weights, gradient: Weights, state: State, numbers: Sequence[float], seed: int
    ) -> Moved:
        new_weights, new_state, falls = {}, {}, {}
        scalars = [np.asarray(number) for number in numbers]
        for position, (name, kernel) in enumerate(self._kernels.items()):
            # A dense layer's gradient comes transposed. Weights and state that follow it in
            # memory spare a slow copy here, and another in the forward pass.
            axes = np.argsort(gradient[name].strides)[::-1]
            arrays = [x.transpose(axes) for x in (weights[name], gradient[name], *state[name])]
            given = dict(zip(kernel.leaves, [*arrays, *scalars], strict=True))
            values = kernel.runner.run(given, kernel.results, stream_key(seed, position))
            back = np.argsort(axes)
            new_weights[name], falls[name], *rest = (
                values[i].transpose(back) for i in kernel.results
            )
            new_state[name] = rest
        return Moved(new_weights, new_state, falls)


class _Kernel:
    """Its nodes have no axes: those of the parameter are the engine's leading ones."""

    def __init__(self, objective: Objective, name: str, rule: Rule, states: int, numbers: int):
        builder, master = Builder(), objective.master[name].format
        with builder.layer(name, "update"):
            # Emitted as they are, because they come already rounded.
            weight, gradient, *state = arrays = [
                builder.emit("constant", (), (), value=stand_in(format), name="")
                for format in (master, objective.storage[name].format, *[master] * states)
            ]
            scalars = [builder.scalar(1.0) for _ in range(numbers)]
            if objective.loss_scale != 1:
                gradient = gradient * (1 / Fraction(objective.loss_scale))
            fall, new_state = rule(gradient, state, scalars)
            results = [builder.result(weight - fall), fall, *new_state]
        self.leaves = [x.node.index for x in arrays] + [x.node.args[0] for x in scalars]
        self.results = [x.node.index for x in results]
        self.runner = Runner(builder.finish({}), _precision(objective, name))


def _precision(objective: Objective, name: str) -> Precision | None:
    """The layer's own arithmetic, unless the optimiser keeps its weights in another format."""
    if objective.precision is None:
        return None
    keys, master = objective.keys[objective.problem.layer_of[name]], objective.master[name]
    own = {"compute": keys.compute.name} if master.format == keys.storage else {}
    return Precision(
        {
            "storage": master.format.name,
            "rounding": master.mode,
            "overflow": "saturate" if master.saturate else "ieee",
            "subnormals": "flush" if master.flush else "keep",
            **own,
        }
    )
