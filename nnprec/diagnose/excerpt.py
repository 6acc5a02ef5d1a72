"""A few evaluations, with all that it takes to judge any simulation of them."""

from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from nnprec.diagnose.figures import RunFigures
from nnprec.numerics.arrays import Array
from nnprec.numerics.digits import relative_error
from nnprec.reference.judged import JudgedValues


class Excerpt:
    @np.errstate(all="ignore")
    def __init__(self, figures: RunFigures, evaluations: Iterable[int]) -> None:
        reference, evaluations = figures.reference, sorted(evaluations)
        self.reference, self.first = reference, evaluations[0]
        breaks = np.flatnonzero(np.diff(evaluations) != 1) + 1
        runs = np.split(np.array(evaluations), breaks)
        feeds = [reference.model.feed(range(run[0], run[-1] + 1)) for run in runs]
        self.feed = {index: np.concatenate([feed[index] for feed in feeds]) for index in feeds[0]}
        self.trace = reference.trace(self.feed, remember=True)
        walks = reference.size_walks(self.trace)
        self.judged: dict[int, JudgedValues] = {}
        for found in reference.judge(self.trace, reference.points.all_output_nodes):
            self.judged |= found.judged
            walks.advance(found.stage)
        outputs = [self.judged[point.nodes[0]] for point in reference.points.outputs]
        each = [[*map(x.sample_norms, walks.finish(i, x))] for i, x in enumerate(outputs)]
        sizes: Array = np.array(each).swapaxes(0, 1)
        self.norms = np.array([truth.norms for truth in outputs])  # (outputs, samples)
        self.against = figures.measurement.typical.yardstick.of_outputs(self.norms, sizes)

    def errors(self, values: Mapping[int, Array]) -> list[Array]:
        """Of each floating-point output's values."""
        with np.errstate(all="ignore"):
            return [
                self.judged[p.nodes[0]].error(values[p.nodes[0]])
                for p in self.reference.points.outputs
            ]

    def error_norms(self, errors: Sequence[Array]) -> Array:
        """As (outputs, samples)."""
        pairs = zip(self.reference.points.outputs, errors, strict=True)
        return np.array([self.judged[point.nodes[0]].sample_norms(x) for point, x in pairs])

    def sample_errors(self, values: Mapping[int, Array]) -> Array:
        """As in `worst_sample_digits`, for the worst of the outputs."""
        return np.asarray(
            relative_error(self.error_norms(self.errors(values)), self.against).max(0)
        )
