"""An optimiser's rule as an elementwise graph, so that its steps round like any others."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from fractions import Fraction

import numpy as np

from nnprec.engine.program import Program
from nnprec.graph.builder import Builder
from nnprec.graph.nodes import Role
from nnprec.graph.tensor import Tensor
from nnprec.numerics.arrays import Array
from nnprec.numerics.draws import stream_key
from nnprec.precision.keys import Precision
from nnprec.questions.train.objective import Objective
from nnprec.questions.train.problem import Params
from nnprec.questions.train.simulations import simulation_of

# (gradient, state, this step's scalars) -> (fall, new state). The new weight is weight - fall.
UpdateRule = Callable[[Tensor, Sequence[Tensor], Sequence[Tensor]], tuple[Tensor, Sequence[Tensor]]]
State = Mapping[str, Sequence[Array]]


@dataclass(frozen=True)
class UpdateResult:
    weights: Params
    state: State
    falls: Params  # what was subtracted from each weight, before the result was rounded


class Update:
    """One kernel for each parameter. It stores weights and state in the master format."""

    def __init__(
        self, objective: Objective, rule: UpdateRule, states: int, numbers: int = 0
    ) -> None:
        self.states = states
        self._kernels = {
            name: _Kernel(objective, name, rule, states, numbers) for name in objective.master
        }

    def at_rest(self, weights: Params) -> State:
        return {name: [np.zeros_like(value)] * self.states for name, value in weights.items()}

    def __call__(
        self, weights: Params, gradient: Params, state: State, numbers: Sequence[float], seed: int
    ) -> UpdateResult:
        new_weights, new_state, falls = {}, {}, {}
        scalars = [np.asarray(number) for number in numbers]
        for position, (name, kernel) in enumerate(self._kernels.items()):
            # A dense layer's gradient is a transposed view. Taking every array in that memory
            # order spares a slow copy here, and another in the next forward pass.
            axes = np.argsort(gradient[name].strides)[::-1]
            arrays = [x.transpose(axes) for x in (weights[name], gradient[name], *state[name])]
            given = dict(zip(kernel.leaves, [*arrays, *scalars], strict=True))
            values = kernel.simulation.compute(given, kernel.results, stream_key(seed, position))
            back = np.argsort(axes)
            new_weights[name], falls[name], *rest = (
                values[i].transpose(back) for i in kernel.results
            )
            new_state[name] = rest
        return UpdateResult(new_weights, new_state, falls)


class _Kernel:
    """Updates one number. The engine takes a parameter's elements as stacked evaluations."""

    def __init__(
        self, objective: Objective, name: str, rule: UpdateRule, states: int, numbers: int
    ):
        builder, master = Builder(), objective.master[name]
        roundings = [master, objective.storage[name], *[master] * states]
        with builder.layer(name, "update"):
            # These need no cast, because they come already rounded.
            weight, gradient, *state = arrays = [builder.emit("input", (), ()) for _ in roundings]
            scalars = [
                builder.cast(builder.emit("input", (), ()), Role.CONSTANT) for _ in range(numbers)
            ]
            if objective.loss_scale != 1:
                gradient = gradient * (1 / Fraction(objective.loss_scale))
            fall, new_state = rule(gradient, state, scalars)
            results = [builder.result(weight - fall), fall, *new_state]
        self.leaves = [x.node.index for x in arrays] + [x.node.args[0] for x in scalars]
        self.results = [x.node.index for x in results]
        program = Program(builder.finish({str(i): x for i, x in enumerate(results)}))
        held = dict(zip(self.leaves, roundings, strict=False))
        self.simulation = simulation_of(program, _precision(objective, name), held)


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
