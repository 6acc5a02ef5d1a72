"""What the commands call. Bad input raises UserError, and does so before any long work."""

from nnprec.api.analysis import analyze, check, compare
from nnprec.api.closeness import assert_close, assert_gradients_close
from nnprec.api.options import Options
from nnprec.api.planning import plan
from nnprec.api.training import train
from nnprec.api.verification import verify
from nnprec.report.analysis import Analysis
from nnprec.report.comparison import Comparison
from nnprec.report.planning import Planning
from nnprec.report.training import Training
from nnprec.report.verdict import Verdict
from nnprec.report.verification import Verification

__all__ = [
    "Analysis",
    "Comparison",
    "Options",
    "Planning",
    "Training",
    "Verdict",
    "Verification",
    "analyze",
    "assert_close",
    "assert_gradients_close",
    "check",
    "compare",
    "plan",
    "train",
    "verify",
]
