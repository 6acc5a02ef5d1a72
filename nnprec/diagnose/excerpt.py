"""A few evaluations, with all that it takes to judge any simulation of them."""

from collections.abc import Mapping, Sequence

import numpy as np

from nnprec.measure.yardstick import Yardstick
from nnprec.numerics.arrays import Array
from nnprec.numerics.digits import relative_error
from nnprec.reference.model import ReferenceModel


class Excerpt:
    def __init__(
        self, subject: ReferenceModel, yardstick: Yardstick, evaluations: Sequence[int]
    ) -> None:
        self.subject, self.first = subject, evaluations[0]
        breaks = np.flatnonzero(np.diff(evaluations) != 1) + 1
        runs = np.split(np.array(evaluations), breaks)
        feeds = [subject.model.feed(range(run[0], run[-1] + 1)) for run in runs]
        self.feed = {index: np.concatenate([feed[index] for feed in feeds]) for index in feeds[0]}
        self.reference = subject.reference.run(self.feed).of
        with np.errstate(all="ignore"):
            self.gauges = subject.gauges(self.reference, len(evaluations), subject.all_output_nodes)
            found = subject.output_sizes(self.reference, self.gauges)
        sizes = np.swapaxes([[gauge.sample_norms(x) for x in pair] for gauge, pair in found], 0, 1)
        self.norms = np.array([gauge.norms for gauge, _ in found])  # (outputs, samples)
        self.against = yardstick.of_outputs(self.norms, sizes)

    def errors(self, values: Mapping[int, Array]) -> list[Array]:
        """Of each floating-point output's values."""
        with np.errstate(all="ignore"):
            return [self.gauges[p.nodes[0]].error(values[p.nodes[0]]) for p in self.subject.outputs]

    def error_norms(self, errors: Sequence[Array]) -> Array:
        """As (outputs, samples)."""
        pairs = zip(self.subject.outputs, errors, strict=True)
        return np.array([self.gauges[point.nodes[0]].sample_norms(x) for point, x in pairs])

    def sample_errors(self, values: Mapping[int, Array]) -> Array:
        """As in `worst_sample_digits`, for the worst of the outputs."""
        return np.asarray(
            relative_error(self.error_norms(self.errors(values)), self.against).max(0)
        )
