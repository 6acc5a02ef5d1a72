"""What bootstrap training found: which sampling learns best, and whether the dtypes differ."""

from collections.abc import Iterator

from nnprec.questions.train.results import ReplicateMean, Resampling, TrainingReport, TrainingRun
from nnprec.report.document import Bullets, Cell, Column, Document, Heading, TableBlock
from nnprec.report.phrases import MISSING
from nnprec.report.training.tables import number


def bootstrap_blocks(report: TrainingReport) -> Document:
    if not report.runs[0].bootstrap:
        return []
    replicates = report.runs[0].bootstrap[0].replicates
    about = f"mean +- standard error of {replicates:,} replicates, on the original set"
    document: Document = [Heading("Bootstrap", about), *map(_table, report.runs)]
    remarks = [*(text for run in report.runs for text in _best(run)), *_differences(report)]
    return document + [Bullets(remarks)] * bool(remarks)


def _sampling(proportions: tuple[float, ...] | None) -> str:
    if proportions is None:
        return "as given"
    if len(proportions) > 2 and len(set(proportions)) == 1:
        return "balanced"
    return ":".join(f"{100 * share:.3g}" for share in proportions)


def _table(run: TrainingRun) -> TableBlock:
    """A column for each sampling, because there may be many classes."""
    diverged = any(way.diverged for way in run.bootstrap)
    figures = [_figures(way, diverged) for way in run.bootstrap]
    columns = (
        Column(_sampling(way.proportions), [*map(Cell, each.values())])
        for way, each in zip(run.bootstrap, figures, strict=True)
    )
    return TableBlock([Column(run.dtype, [*map(Cell, figures[0])], "text"), *columns])


def _figures(way: Resampling, diverged: bool) -> dict[str, str]:
    figures = {"loss": _loss(way.loss)}
    if way.recall:
        figures["accuracy"] = _percent(way.accuracy)
        figures |= {f"recall of class {i}": _percent(x) for i, x in enumerate(way.recall)}
        figures["mean recall"] = _percent(way.mean_recall)
    if diverged:
        figures["diverged, left out"] = f"{way.diverged:,}"
    return figures


def _loss(loss: ReplicateMean | None) -> str:
    return f"{number(loss.mean)} +- {number(loss.stderr, 2)}" if loss else MISSING


def _percent(share: ReplicateMean | None) -> str:
    return f"{share.mean:.1%} +- {share.stderr:.1%}" if share else MISSING


def _best(run: TrainingRun) -> Iterator[str]:
    recalls = [(way.mean_recall, way.proportions) for way in run.bootstrap if way.mean_recall]
    if len(recalls) > 1:
        (best, shares), (second, _), *_ = sorted(recalls, key=lambda each: -each[0].mean)
        clear = best.mean - second.mean > max(best.stderr, second.stderr)
        yield (
            f"In {run.dtype}, sampling {_sampling(shares)} gives the best mean recall, "
            f"by {'more' if clear else 'no more'} than the standard error."
        )


def _differences(report: TrainingReport) -> Iterator[str]:
    parts: dict[str, list[str]] = {}
    several = len(report.runs[0].bootstrap) > 1
    for each in report.differences:
        sampling = f", sampling {_sampling(each.proportions)}" * several
        size = f"{each.difference:+z.2g}" if each.figure == "loss" else f"{each.difference:+z.2%}"
        verdict = "larger than" if each.exceeds_stderr else "within"
        lead = f"{each.dtype} against {each.against}{sampling}"
        parts.setdefault(lead, []).append(f"{each.figure} {size}, {verdict} the standard error")
    for lead, texts in parts.items():
        yield f"{lead}: {'; '.join(texts)}."
