"""Runs `nnprec.check` on a case, and holds its verdict, blame and remedies against the oracle."""

import tempfile
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

import nnprec
from tests.differential.cases import Case
from tests.differential.oracle import LARGE_LOSS, Judge, Oracle, Verdict

MOST_SETTINGS = 3
TRIAL_GAP = 0.05  # digits between what a trial claims and what its settings give
NOT_CAUSES = {"low_headroom", "model_mismatch"}  # they say nothing of digits that were lost

MISSES = (
    "false pass",
    "false alarm",
    "no verdict",
    "refused",
    "changed",
    "wrong blame",
    "no cause",
    "no remedy",
    "wrong trial",
)


@dataclass
class Score:
    seed: int
    hazard: str
    verdict: Verdict  # the oracle's
    large_loss: bool = False  # the planted layers cost two digits or more
    blamed_share: float | None = None  # of the layers, if the report names a cause
    trials: int = 0
    raises: bool = False  # PyTorch does, in the dtype
    corrected: bool = False  # the real run overruled the simulation
    misses: dict[str, str] = field(default_factory=dict)  # the evidence for each of MISSES
    report: str = ""


def score(case: Case) -> Score:
    oracle = Oracle(case)
    large_loss = oracle.recovered(case.network.planted) >= LARGE_LOSS
    result = Score(case.seed, case.hazard, oracle.verdict, large_loss)
    with tempfile.TemporaryDirectory() as folder:
        path = case.write(Path(folder))
        try:
            report = nnprec.check(path)
            causes = [
                finding
                for finding in report.runs[0].findings
                if finding.severity != "info" and finding.code not in NOT_CAUSES
            ]
            trials = [finding.trial for finding in report.runs[0].findings if finding.trial]
            result.misses |= unconfirmed(path, trials)
        except Exception as error:  # a refusal or a crash is one case's miss, and the rest go on
            result.misses["no verdict"] = repr(error)
            return result
    result.report, result.trials = report.to_text(width=100), len(trials)
    result.misses |= wrong_verdict(report, oracle)

    harmed, lost = oracle.harm
    if blamed := {layer for each in causes for layer in each.blamed}:
        result.blamed_share = len(blamed) / (len(case.network.nodes) + 1)
        if (back := oracle.recovered(blamed)) < lost / 2:
            evidence = f"{harmed} loses {lost:.2f} digits, and {sorted(blamed)} recover {back:.2f}"
            result.misses["wrong blame"] = evidence
    if large_loss and not causes:
        result.misses["no cause"] = f"{harmed} loses {lost:.2f} digits"
    elif large_loss and all(len(trial.settings) > MOST_SETTINGS for trial in trials):
        result.misses["no remedy"] = f"tried {[trial.settings for trial in trials]}"
    return result


def wrong_verdict(report, oracle: Judge) -> Iterator[tuple[str, str]]:
    if report.passed and oracle.verdict == "fail":
        yield "false pass", next(why for verdict, why in oracle.rulings if verdict == "fail")
    if not report.passed and oracle.verdict == "pass":
        yield "false alarm", report.violations[0].message


def unconfirmed(path: Path, trials: list) -> Iterator[tuple[str, str]]:
    for trial in trials:
        digits = nnprec.analyze(path, set=list(trial.settings)).runs[0].output.digits
        if abs(digits - trial.digits) > TRIAL_GAP:
            yield "wrong trial", f"{trial.settings} give {digits:.2f}, not {trial.digits:.2f}"
