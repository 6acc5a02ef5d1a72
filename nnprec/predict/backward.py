"""Carries errors through a training step, whose gradients jump where a decision changes.

A ReLU's result hardly changes if an error takes its operand across 0, but all of the gradient
there appears or vanishes. That happens to a part of the values as large as their relative error e,
so the gradient's own is about sqrt(e). No slope shows this. But the backward pass is linear in the
gradient, so a probe can take the jump and go on to first order.
"""

import numpy as np

from nnprec.graph.nodes import Node
from nnprec.graph.primitives import Kind
from nnprec.numerics.arrays import Array
from nnprec.numerics.float64 import FUNCTIONS
from nnprec.predict.forward import Error, ErrorProbes

_SAME = 2.0**-20  # of the errors: a smaller difference is only the probes' own rounding


class GradientProbes(ErrorProbes):
    def _step(self, node: Node, errors: list[Error]) -> Error:
        if node.constant or all(error is None for error in errors):
            return super()._step(node, errors)
        if node.op in ("maximum", "max") and not node.integer:
            return self._chosen(node, errors)
        if node.index not in self._steps.backward:
            return super()._step(node, errors)
        if node.kind is Kind.COMPARISON:
            return self._compared(node, errors)
        nodes = self._steps.program.graph.nodes
        smooth = [None if nodes[i].integer else e for i, e in zip(node.args, errors, strict=True)]
        error = super()._step(node, smooth)
        if all(a is b for a, b in zip(errors, smooth, strict=True)):
            return error
        jump = self._difference(node, self._erring(node, errors), self._erring(node, smooth))
        return jump if error is None else error if jump is None else error + jump

    def _steady(self, node: Node, y: Array, std: Array) -> Array:
        return np.array(True) if node.index in self._steps.seeds else super()._steady(node, y, std)

    def _chosen(self, node: Node, errors: list[Error]) -> Error:
        """With its kink, since a backward kernel finds the winner from the result."""
        y = self._steps.values(node.index).real
        leads = [
            np.nan_to_num(self._steps.values(arg).real - y) + (0.0 if error is None else error)
            for arg, error in zip(node.args, errors, strict=True)
        ]
        return self._with_own(node, np.asarray(FUNCTIONS[node.op](*leads), self._probes.dtype), y)

    def _compared(self, node: Node, errors: list[Error]) -> Error:
        a, b = (self._steps.values(arg).real for arg in node.args)
        da, db = (np.zeros(()) if error is None else error for error in errors)
        gap = np.where(np.isfinite(a - b), a - b + (da - db), np.nan_to_num(a - b))
        gap = np.where(abs(gap) <= _SAME * (abs(da) + abs(db)), 0.0, gap)
        found = FUNCTIONS[node.op](gap, np.zeros(()))
        return self._difference(node, found, self._steps.values(node.index).real)

    def _erring(self, node: Node, errors: list[Error]) -> Array:
        xs = (self._steps.values(arg).real for arg in node.args)
        erring = [x if error is None else x + error for x, error in zip(xs, errors, strict=True)]
        return self._steps.rounder.unrounded(node, erring)

    def _difference(self, node: Node, after: Array, before: Array) -> Error:
        change = np.where(after == before, 0.0, after - before).astype(self._probes.dtype)
        shape = len(self._probes.numbers), *self._steps.values(node.index).shape
        return np.broadcast_to(change, shape) if change.any() else None
