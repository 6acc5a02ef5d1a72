"""Turns If, Loop and Scan into plain steps, once the shapes and constants are known.

The node `add` in iteration 3 of the node `loop` becomes the layer `loop/3/add`.
"""

from collections.abc import Generator, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import count
from typing import Any

import numpy as np

from nnprec.frontends.onnx.network import Body, OnnxNetwork, OnnxStep
from nnprec.frontends.onnx.operators.movement import UNROLLED
from nnprec.frontends.onnx.support import refusal, undecided
from nnprec.frontends.shared.dtypes import BOOL, INT64, Constant, DType
from nnprec.frontends.shared.importer import Importer, blaming
from nnprec.graph.nodes import INPUT_LAYER, unused_name

_MAX_UNROLLED = 10_000  # nodes, over all the iterations and branches of a model

# It yields steps, and returns the names of values.
_Run = Generator[OnnxStep, None, list[str]]


class Unroller:
    """The importer must have recorded each step before it asks for the next."""

    def __init__(self, network: OnnxNetwork, importer: Importer) -> None:
        self.decisions: list[int] = []  # each condition, count and length that was looked at
        self._network, self._importer = network, importer
        self._layers = {INPUT_LAYER, *(step.name for step in network.steps)}
        self._values = {*network.inputs, *network.constants}
        self._values.update(name for step in network.steps for name in step.outputs)
        self._constants: dict[Body, dict[str, str]] = {}
        self._nodes = 0

    def steps(self) -> Iterator[OnnxStep]:
        for step in self._network.steps:
            yield from self._plain(step)

    def _plain(self, step: OnnxStep) -> Iterator[OnnxStep]:
        if not step.bodies:
            yield step
            return
        unroll = {"If": self._if, "Loop": self._loop, "Scan": self._scan}[step.operator]
        with blaming(partial(self._network.mistake, step=step)):
            yield from unroll(step, step.own_inputs)

    def _if(self, step: OnnxStep, inputs: Sequence[str]) -> Iterator[OnnxStep]:
        branch = "then_branch" if self._decide(step, inputs[0], "condition") else "else_branch"
        results = yield from self._run(step, step.attributes[branch], step.name, [])
        yield from self._finish(step, results, [], [])

    def _loop(self, step: OnnxStep, inputs: Sequence[str]) -> Iterator[OnnxStep]:
        body: Body = step.attributes["body"]
        limit, going = [*inputs, "", ""][:2]  # both are optional
        state = [*inputs[2:]]
        trips = self._decide(step, limit, "count") if limit else None
        going, kept, rows = going or self._number(step, 1, BOOL), len(state), []
        for i in count():
            if (trips is not None and i >= trips) or not self._decide(step, going, "condition"):
                break
            if i == 1 and not _can_stop(body):
                self._check_size(body, _MAX_UNROLLED if trips is None else trips - 1)
            arguments = [self._number(step, i, INT64), going, *state]
            going, *results = yield from self._run(step, body, f"{step.name}/{i}", arguments)
            state = results[:kept]
            rows.append(results[kept:])
        columns = [*zip(*rows, strict=True)]
        yield from self._finish(step, state, columns, [0] * len(columns))

    def _scan(self, step: OnnxStep, inputs: Sequence[str]) -> Iterator[OnnxStep]:
        if self._network.opsets[""] < 9:
            raise ValueError("it is supported from opset 9")
        body, kept = step.attributes["body"], len(inputs) - step.attributes["num_scan_inputs"]
        if not 0 <= kept < len(inputs):
            raise ValueError("num_scan_inputs does not fit its inputs")
        state, rows = [*inputs[:kept]], []
        sliced: list[list[str]] = []
        for name, axis, order in _scanned(step, "input", inputs[kept:]):
            length = self._importer.values[name].tensor.shape[axis]
            self.decisions.append(length)
            self._check_size(body, length)
            label = f"{step.name}/{body.inputs[kept + len(sliced)]}"
            sliced.append([_fresh(f"{label}/{i}", self._values) for i in range(length)])
            yield self._added(step, label, f"{UNROLLED}.Split", [name], sliced[-1], axis=axis)
            sliced[-1] = sliced[-1][::order]
        for i, entries in enumerate(zip(*sliced, strict=True)):
            results = yield from self._run(step, body, f"{step.name}/{i}", [*state, *entries])
            state = results[:kept]
            rows.append(results[kept:])
        stacks = _scanned(step, "output", [*zip(*rows, strict=True)])
        columns = [column[::order] for column, _, order in stacks]
        yield from self._finish(step, state, columns, [axis for _, axis, _ in stacks])

    def _run(self, owner: OnnxStep, body: Body, prefix: str, arguments: Sequence[str]) -> _Run:
        self._check_size(body, 1)
        self._nodes += _size(body)
        if len(arguments) != len(body.inputs) or "" in arguments:
            raise ValueError(f"its inputs do not fit the {len(body.inputs)} of its body")
        names = dict(zip(owner.captured[::-1], owner.inputs[::-1], strict=False))
        names |= {"": "", **self._stored(owner, body)}
        names |= zip(body.inputs, arguments, strict=True)
        for step in body.steps:
            inputs = [names[name] for name in step.inputs]
            names |= {y: _fresh(f"{prefix}/{y}", self._values) for y in step.outputs if y}
            name = _fresh(f"{prefix}/{step.name.lstrip('/')}", self._layers)
            module, outputs = step.module or _module(owner), [names[y] for y in step.outputs]
            yield from self._plain(
                replace(step, name=name, module=module, inputs=inputs, outputs=outputs)
            )
        return [names[name] for name in body.outputs]

    def _finish(
        self,
        step: OnnxStep,
        values: Sequence[str],
        columns: Sequence[Sequence[str]],
        axes: Sequence[int],
    ) -> Iterator[OnnxStep]:
        """A layer for each of the node's outputs: first single values, and then stacked ones."""
        for i, name in enumerate(step.outputs):
            label, column = f"{step.name}/output_{i}", i - len(values)
            if name and column < 0:
                yield self._added(step, label, "Identity", [values[i]], [name])
            elif name and column < len(columns):
                stack = f"{UNROLLED}.Concat"
                yield self._added(step, label, stack, columns[column], [name], axis=axes[column])
            elif name:
                raise ValueError(f"no iteration or branch gives its output '{name}'")

    def _added(
        self,
        owner: OnnxStep,
        name: str,
        operator: str,
        inputs: Sequence[str],
        outputs: Sequence[str],
        **attributes: int,
    ) -> OnnxStep:
        name = _fresh(name, self._layers)
        return OnnxStep(name, _module(owner), operator, inputs, outputs, attributes)

    def _stored(self, owner: OnnxStep, body: Body) -> dict[str, str]:
        """A body's own constants, which all its iterations share."""
        if body not in self._constants:
            names = {name: _fresh(f"{owner.name}/{name}", self._values) for name in body.constants}
            for name, constant in body.constants.items():
                self._importer.add_constant(names[name], constant)
            self._constants[body] = names
        return self._constants[body]

    def _number(self, owner: OnnxStep, value: int, dtype: DType) -> str:
        name = _fresh(f"{owner.name}/{value}/{dtype}", self._values)
        self._importer.add_constant(name, Constant(np.array(float(value)), dtype))
        return name

    def _decide(self, step: OnnxStep, name: str, role: str) -> int:
        x = self._importer.values[name].tensor
        if not x.constant:
            raise refusal(self._network, [(undecided(step, role), step)])
        self.decisions.append(int(self._importer.known(x).item()))
        return self.decisions[-1]

    def _check_size(self, body: Body, runs: int) -> None:
        if self._nodes + runs * _size(body) > _MAX_UNROLLED:
            raise ValueError(
                f"unrolled, the model's loops have more than {_MAX_UNROLLED:,} nodes, which is the "
                "limit: give it a shorter sequence, or export fewer steps"
            )


def _size(body: Body) -> int:
    return max(len(body.steps), 1)


def _can_stop(body: Body) -> bool:
    """Whether a Loop's condition depends on the iteration's number or on the carried values."""
    changing = {body.inputs[0], *body.inputs[2:]}
    for step in body.steps:
        if not changing.isdisjoint(step.inputs):
            changing.update(filter(None, step.outputs))
    return body.outputs[0] in changing


def _scanned(step: OnnxStep, side: str, values: Sequence[Any]) -> list[tuple[Any, int, int]]:
    """Each of a Scan's scanned inputs or outputs, with its axis, and -1 if it runs backwards."""
    axes, backwards = (
        step.attributes.get(f"scan_{side}_{key}", [0] * len(values))
        for key in ("axes", "directions")
    )
    return [*zip(values, axes, (-1 if back else 1 for back in backwards), strict=True)]


def _module(owner: OnnxStep) -> str:
    return owner.module or owner.name


def _fresh(name: str, taken: set[str]) -> str:
    taken.add(name := unused_name(name, taken))
    return name
