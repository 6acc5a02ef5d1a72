"""Each way in which a run can fail. Nothing passes by default, and no finding is looked at."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from nnprec.config.budget import Limits
from nnprec.errors import UserError
from nnprec.harm import APART, FLOOR, LEAST_AGREEMENT, stands_out
from nnprec.precision.globs import matches
from nnprec.results import IntegerOutput, LayerResult, OutputResult, Run, Violation
from nnprec.verdict.budget import Budget
from nnprec.verdict.limits import held_against, is_held, require_figures, shown


def misses(budget: Budget, run: Run, verified_digits: float) -> list[Violation]:
    """With no layer to blame yet. Every glob that matches a layer applies to it."""
    rules, config = _Rules(budget, run), budget.config
    require_figures(config, run.outputs)
    found = [*rules.cannot_run()]
    for output in run.outputs:
        found += rules.broken(output)
        found += rules.limits(output, config)
        found += rules.dropped(output, verified_digits)
    for integers in run.integer_outputs:
        found += rules.changed(integers)
    outputs = {output.name for output in run.outputs}
    layers = [*(layer for layer in run.layers if layer.name not in outputs), *run.outputs]
    for glob, limits in config.layers.items():
        matched = [layer for layer in layers if matches(layer.name, glob, layer.module)]
        if not matched:
            raise limits.mistake(None, f"the budget's glob '{glob}' matches no measured layer")
        for name in {layer.name for layer in matched if limits.vector_keys}:
            require_figures(limits, [layer for layer in matched if layer.name == name])
        found += [each for layer in matched for each in rules.limits(layer, limits)]
    return list(dict.fromkeys(found))


def cheapest(runs: Iterable[Run], violations: Iterable[Violation]) -> Run | None:
    """The run with the fewest bytes that meets the budget; of equals, the most accurate."""
    failed = {violation.dtype for violation in violations}
    passing = (run for run in runs if run.dtype not in failed)
    return min(passing, key=lambda run: (run.bytes, -(run.output.digits or 0)), default=None)


@dataclass(frozen=True)
class _Rules:
    budget: Budget
    run: Run

    def cannot_run(self) -> Iterator[Violation]:
        if (real := self.run.real_run) and real.error:
            message = f"PyTorch raises an error in {self.run.dtype}, at {real.place}: {real.error}"
            yield self._miss(self.run.output.name, "cannot_run", 1, 0, message)

    def broken(self, output: OutputResult) -> Iterator[Violation]:
        """What no limit need be set for: values that are not finite, a ruin, and lost parts."""
        name, called = output.name, _called(output)
        digits, own = _known(output.digits, "digits", output), self.budget.limits_for(output)
        whole, of_samples = _most(own, "min_digits"), _most(own, "min_worst_sample_digits")
        in_digits = whole is not None or of_samples is not None
        of_its_kind = any(is_held(limits, output) for limits in own)
        in_its_units = any(limits.max_abs_error for limits in own)
        if count := output.nonfinite_samples:
            message = f"{called} is NaN or infinite in {count:,} of the samples, and none may be"
            yield self._miss(name, "not_finite", count, 0, message)
            return

        is_ruined = output.health == "ruined" and (of_its_kind or not in_digits)
        has_floor = not (in_its_units or of_its_kind or output.health == "works")
        if is_ruined:
            message = f"{called} is ruined in some samples or positions, and none may be"
            yield self._miss(name, "ruined", output.worst_sample_digits or 0, FLOOR, message)
        if not digits > 0 and (has_floor or is_ruined):
            yield self._miss(name, "no_digits", 0, FLOOR, f"{called} keeps no digits")
        elif has_floor and not in_digits and not is_ruined:
            yield from self._under_the_floor(output, digits)

        floor = FLOOR if has_floor and not output.health else None
        worst = output.worst_sample_digits or 0.0
        limit = floor if whole is None else whole
        apart = stands_out(worst, min(digits, self.run.ordinary_digits))
        if apart and of_samples is None and limit is not None and worst < limit:
            part = f"Sample {output.worst_sample}"
            yield self._lost(output, "lost_sample", part, worst, limit, whole is None)
        if (feature := output.lost_feature) and limit is not None and feature.digits < limit:
            part = feature.name.capitalize()
            yield self._lost(output, "lost_feature", part, feature.digits, limit, whole is None)

    def _under_the_floor(self, output: OutputResult, digits: float) -> Iterator[Violation]:
        """A format that has under two digits to start with may still lose one.

        For logits and embeddings, being degraded takes the place of being under the floor.
        """
        limit = self.run.ordinary_digits - APART
        limit = limit if output.health else min(FLOOR, limit)
        if digits < limit:
            state = "is degraded and keeps" if output.health else "keeps"
            message = (
                f"{_called(output)} {state} {_apart(digits, limit)} digits, and with no limit "
                f"of its own the floor is {limit:.2g}"
            )
            yield self._miss(output.name, "floor", digits, limit, message)

    def _lost(
        self, output: OutputResult, rule: str, part: str, kept: float, limit: float, is_floor: bool
    ) -> Violation:
        name = "the floor" if is_floor else "min_digits"
        message = (
            f"{part} of {_called(output)} keeps {_apart(kept, limit)} digits, where the whole "
            f"keeps {output.digits:.2f}, and {name} is {limit:g}"
        )
        return self._miss(output.name, rule, kept, limit, message)

    def limits(self, layer: LayerResult, limits: Limits) -> Iterator[Violation]:
        for key, limit, figure, wording in held_against(limits, layer):
            if key == "min_agreement" and figure is None:
                if any(integers.digits is None for integers in self.run.integer_outputs):
                    continue
                cause = (
                    f"'{_called(layer)}' has no agreement: it is one value, which is no "
                    "probability and never changes its sign"
                )
                hint = "if it is a logit, say so with --output-kind logits"
                raise limits.mistake(key, cause, hint)
            value = _known(figure, key, layer)
            if not _meets(key, value, limit):
                said = wording.format(_apart(value, limit))
                message = f"{_called(layer)} {said}, and {key} is {shown(limit)}"
                yield self._miss(layer.name, key, value, limit, message)

    def changed(self, output: IntegerOutput) -> Iterator[Violation]:
        """Labels are held to `min_agreement`, and quantities such as pixels to the other limits."""
        config, kept = self.budget.config, output.digits
        held = [("min_agreement", config.min_agreement, output.agreement, "has an agreement of {}")]
        if kept is not None:
            largest = max(config.max_abs_error) if config.max_abs_error else None
            lost, keeps = self.run.start_digits - kept, "keeps {} digits"
            held = [
                ("min_digits", config.min_digits, kept, keeps),
                ("min_worst_sample_digits", config.min_worst_sample_digits, kept, keeps),
                ("max_abs_error", largest, output.max_abs_error or 0, "is off by over {}"),
            ]
            if all(limit is None for _, limit, _, _ in held):
                held.append(("floor", FLOOR, kept, keeps))
            held.append(("max_lost_digits", config.max_lost_digits, lost, "loses {} digits"))
        elif config.min_agreement is None:
            held = [("labels", LEAST_AGREEMENT, output.agreement, "has an agreement of {}")]
        for key, limit, value, wording in held:
            if limit is not None and not _meets(key, value, limit):
                name = key if key in Limits.model_fields else "the floor"
                said = wording.format(_apart(value, limit))
                message = f"{output.tensor} {said}, and {name} is {limit:g}"
                yield self._miss(output.name, key, value, limit, message)

    def dropped(self, output: OutputResult, cap: float) -> Iterator[Violation]:
        """The first of the baseline's figures that has fallen too far."""
        if self.budget.baseline is None:
            return
        before, most = self.budget.baseline.runs[self.run.dtype], self.budget.max_drop
        _known(output.digits, "max_drop", output)
        for against, earlier, now in before.compared(output):
            # An exact output has the digits of its reference, which may have been another then.
            earlier = min(earlier, cap)
            if not (drop := earlier - now) <= most:
                message = (
                    f"{_called(output)} fell by {_apart(drop, most)} digits{against}, from "
                    f"{earlier:.2f} to {now:.2f}, and max_drop is {most:g}"
                )
                yield self._miss(output.name, "max_drop", drop, most, message)
                return

    def _miss(self, layer: str, rule: str, value: float, limit: float, message: str) -> Violation:
        return Violation(
            dtype=self.run.dtype,
            layer=layer,
            rule=rule,
            criterion=rule,
            value=value,
            limit=limit,
            blame=None,
            message=message,
        )


def _most(limits: Sequence[Limits], key: str) -> float | None:
    given = (getattr(each, key) for each in limits)
    return max((limit for limit in given if limit is not None), default=None)


def _meets(key: str, figure: float, limit: float) -> bool:
    return figure <= limit if key.startswith("max") else figure >= limit


def _known(figure: float | None, key: str, layer: LayerResult) -> float:
    if figure is None:
        raise UserError(f"`{key}` cannot be judged: '{layer.name}' has no such figure")
    return figure


def _called(layer: LayerResult) -> str:
    return (isinstance(layer, OutputResult) and layer.tensor) or layer.name


def _apart(value: float, limit: float) -> str:
    """With enough decimals to show on which side of the limit it is."""
    form = "f" if value == 0 or 0.1 <= abs(value) < 1e4 else "g"
    texts = [f"{value:.{places}{form}}" for places in range(2, 17)]
    return next((text for text in texts if (float(text) - limit) * (value - limit) > 0), texts[0])
