"""Where a run's error comes from, and what reports call those layers and findings."""

from nnprec.graph.nodes import INPUT_LAYER
from nnprec.harm import is_breaking
from nnprec.questions.train.results import TrainingRun
from nnprec.results import Breakdown, Finding, Run

OWN_ERROR = "(input error)"
_TROUBLES = {
    "invalid": "a NaN born",
    "cannot_run": "code that cannot run",
    "kernel_differs": "a kernel that differs",
}
BREAKDOWNS: dict[Breakdown, str] = {
    "range": "values leave the format's range",
    "decision": "rounding changes a discrete decision",
    "under_a_digit": "under one digit is left",
}


def owner(run: Run, name: str) -> str:
    """A layer by the user's own name for its module, where there is one."""
    return next((layer.module for layer in run.layers if layer.name == name), "") or name


def place(run: Run, name: str) -> str:
    """`encoder.norm (Pow)` for the layer `/encoder/norm/Pow` of the module `encoder.norm`."""
    module = owner(run, name)
    return name if name.startswith(module) else f"{module} ({name.rpartition('/')[2] or name})"


def trouble(finding: Finding) -> str:
    name = _TROUBLES.get(finding.code, finding.code.replace("_", " "))
    return name + "s" * finding.code.endswith("_gradient")


def trouble_in(run: Run, finding: Finding) -> str:
    if finding.code == "input_error":
        return "the input's own error"
    return f"{trouble(finding)} in {owner(run, finding.layer)}"


def root_cause(run: Run | TrainingRun) -> Finding | None:
    return next((finding for finding in run.findings if finding.severity == "error"), None)


def breakage(run: Run) -> Finding | None:
    """The root cause, if some error breaks an output or a part of it."""
    errors = (finding.harm for finding in run.findings if finding.severity == "error")
    return root_cause(run) if any(map(is_breaking, errors)) else None


def module_shares(run: Run) -> dict[str, float]:
    shares: dict[str, float] = {}
    for layer in run.layers:
        module = layer.module or layer.name
        shares[module] = shares.get(module, 0) + (layer.error_share or 0)
    if noise := noise_share(run):  # which no format of the input's changes
        shares |= {INPUT_LAYER: max(shares[INPUT_LAYER] - noise, 0.0), OWN_ERROR: noise}
    return shares


def noise_share(run: Run) -> float:
    return sum(each.share for each in run.sources if each.source == "noise")
