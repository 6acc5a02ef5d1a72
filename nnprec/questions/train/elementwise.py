"""An optimiser's formula is a graph for one number, so that its steps round like any others.

The engine takes a parameter's elements as stacked evaluations.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from nnprec.engine.evaluate import evaluate
from nnprec.engine.program import Program
from nnprec.graph.builder import Builder
from nnprec.graph.nodes import Node, Role
from nnprec.graph.tensor import Tensor
from nnprec.numerics.arrays import Array
from nnprec.numerics.rules import Rounding
from nnprec.precision.keys import Precision, Resolved
from nnprec.precision.modes import CPU
from nnprec.questions.train.objective import Objective, simulation_of

Tensors = Sequence[Tensor]
Formula = Callable[[Tensors, Tensors], Tensors]  # (arrays, numbers) -> results

_SLAB = 2**16  # elements at a time, to stay in the CPU's cache
_WORTH_SLABS = 4 * _SLAB


class Elementwise:
    """For one parameter. `held` says how each array comes rounded. It stores as the first is."""

    def __init__(
        self,
        objective: Objective,
        name: str,
        formula: Formula,
        held: Sequence[Rounding],
        numbers: int = 0,
    ) -> None:
        builder = Builder()
        with builder.layer(name, "update"):
            arrays = [builder.emit("input", (), ()) for _ in held]
            scalars = [
                builder.cast(builder.emit("input", (), ()), Role.CONSTANT) for _ in range(numbers)
            ]
            results = formula(arrays, scalars)
        self._arrays = [x.node.index for x in arrays]
        self._numbers = [x.node.args[0] for x in scalars]
        self._results = [x.node.index for x in results]
        program = Program(builder.finish({str(i): x for i, x in enumerate(results)}))
        precision = objective.precision and _precision(objective.keys[name], held[0])
        roundings = dict(zip(self._arrays, held, strict=True))
        self._simulation = simulation_of(program, precision, roundings)

    def __call__(
        self, arrays: Sequence[Array], numbers: Sequence[float], seed: int, like: int = 0
    ) -> list[Array]:
        """The results lie in memory as the array at `like` does.

        A dense layer's gradient is a transposed view. Taking every array in that order spares a
        slow copy here, and another in the next forward pass.
        """
        axes = np.argsort(arrays[like].strides)[::-1]
        arrays, back = [x.transpose(axes) for x in arrays], np.argsort(axes)
        shape, size = arrays[like].shape, arrays[like].size
        if size < _WORTH_SLABS:
            return [x.transpose(back) for x in self._compute(arrays, numbers, seed, 0)]
        flat, results = [x.reshape(-1) for x in arrays], list[Array]()
        for first in range(0, size, _SLAB):
            slab = slice(first, first + _SLAB)
            parts = self._compute([x[slab] for x in flat], numbers, seed, first)
            results = results or [np.empty(size, part.dtype) for part in parts]
            for result, part in zip(results, parts, strict=True):
                result[slab] = part
        return [x.reshape(shape).transpose(back) for x in results]

    def _compute(
        self, arrays: Sequence[Array], numbers: Sequence[float], seed: int, first: int
    ) -> list[Array]:
        simulation = self._simulation
        given = dict(zip(self._arrays, arrays, strict=True))
        given |= dict(zip(self._numbers, map(np.asarray, numbers), strict=True))
        steady, fresh = simulation.step_from(0), replace(simulation, seed=seed).step_from(first)

        def step(node: Node, args: list[Array]) -> Array:
            return (steady if node.constant else fresh)(node, args)

        steps = simulation.steps_between(given, self._results)
        values = evaluate(steps, step, given, set(self._results), simulation.constants)
        return [values[index] for index in self._results]


def stored(x: Tensor) -> Tensor:
    return x.builder.result(x)


def alpha(objective: Objective, x: Tensor, value: float) -> Tensor | float:
    """A number that `add_` takes, which PyTorch's CPU kernel first rounds to the tensor's type."""
    on_cpu = objective.precision and objective.precision.keys.get("device") == CPU
    return stored(x.builder.scalar(value)) if on_cpu and objective.problem.is_module else value


def _precision(keys: Resolved, storing: Rounding) -> Precision:
    """The layer's own arithmetic, unless the results are kept in another format than its own."""
    own = {"compute": keys.compute.name} if storing.format == keys.storage else {}
    return Precision(
        {
            "storage": storing.format.name,
            "rounding": storing.mode,
            "overflow": "saturate" if storing.saturate else "ieee",
            "subnormals": "flush" if storing.flush else "keep",
            **own,
        }
    )
