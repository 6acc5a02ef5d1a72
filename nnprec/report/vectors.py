"""The figures that logits and embeddings are judged by, in words and as columns."""

import math
from collections.abc import Callable, Iterator, Sequence

from nnprec.report.document import Cell, Column, Tone
from nnprec.report.phrases import MISSING, factor, percent
from nnprec.results import Health, OutputResult, Run

_TONES: dict[Health | None, Tone] = {"degraded": "warning", "ruined": "bad"}


def vector_outputs(run: Run) -> list[OutputResult]:
    return [output for output in run.outputs if output.health]


def shared_figure(run: Run) -> str:
    """What the layers' shares are of."""
    logits = all(output.kl_divergence is not None for output in run.outputs)
    return "the KL divergence" if logits else "the error"


def vector_figures(run: Run) -> str:
    """Such as "KL 0.031, perplexity 32.1 (+2.8%), top-1 agreement 88.0%". Empty for values."""
    outputs = vector_outputs(run)
    return "; ".join(
        ", ".join(_figures(output)) + f" in {output.tensor or output.name}" * (len(outputs) > 1)
        for output in outputs
    )


def vector_columns(runs: Sequence[Run]) -> Iterator[Column]:
    """Each has the worst of a run's outputs, as a budget applies to them all."""

    def column(
        title: str, field: str, sign: int, spell: Callable[[float], str]
    ) -> Iterator[Column]:
        def cell(run: Run) -> Cell:
            outputs = [output for output in run.outputs if getattr(output, field) is not None]
            worst = max(outputs, key=lambda output: sign * getattr(output, field), default=None)
            if worst is None:
                return Cell(MISSING)
            return Cell(spell(getattr(worst, field)), _TONES.get(worst.health, "plain"))

        cells = [cell(run) for run in runs]
        if any(each.text != MISSING for each in cells):
            yield Column(title, cells)

    yield from column("KL", "kl_divergence", 1, divergence)
    yield from column("ppl", "perplexity_ratio", 1, change)
    yield from column("cosine", "cosine", -1, cosine)


def divergence(value: float) -> str:
    return f"{value:.1e}" if 0 < value < 1e-3 else f"{value:.2g}" if value < 10 else f"{value:.3g}"


def change(ratio: float) -> str:
    """+0.03%, +2.8%, x3.50."""
    return f"x{factor(ratio)}" if ratio >= 2 else f"{ratio - 1:+z.{1 + (abs(ratio - 1) < 0.01)}%}"


def cosine(value: float) -> str:
    """With two figures after the nines, and never rounded to 1."""
    places = 1 - math.floor(math.log10(1 - value)) if value < 1 else 0
    return f">0.{'9' * 7}" if places > 8 else f"{value:z.{max(places, 2)}f}"


def _figures(output: OutputResult) -> Iterator[str]:
    if output.cosine is not None:
        yield f"least cosine {cosine(output.cosine)}"
    if output.kl_divergence is not None:
        yield f"KL {divergence(output.kl_divergence)}"
        if output.perplexity_ratio is not None:
            yield f"perplexity {factor(output.perplexity)} ({change(output.perplexity_ratio)})"
        yield f"top-1 agreement {percent(output.agreement, 1)}"
