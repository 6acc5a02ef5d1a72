"""Chooses a dtype for each layer, as a mixed-integer linear programme."""

from collections.abc import Iterable
from itertools import combinations

import highspy
import numpy as np

from nnprec.numerics.arrays import Array
from nnprec.questions.plan.prices import Choice, Prices

ANY = -1  # in a choice that was tried: another dtype here alone makes no new choice

_GAP = 1e-3  # the part of the cost by which an answer may be worse than the best
_NODES = 2000  # a limit in work, not in time, so that the answer is the same everywhere
_TIDINESS = 1e-2  # of the least cost, spread over the layers: worth paying for a shorter plan
_HOPELESS = 1e6  # a larger load is cut to this, since the solver takes no infinities
_MOST_RESCALINGS = 8  # each gains several decades of variance


def most_accurate(prices: Prices) -> Choice:
    """A layer in which every dtype overflows takes the one that it does best in."""
    ranks = np.argsort(np.argsort(prices.variances.sum((0, 2))))
    return tuple(np.lexsort(np.broadcast_arrays(ranks, _barred(prices)), axis=1)[:, 0].tolist())


def cheapest(prices: Prices, limits: Array, tried: Iterable[Choice]) -> Choice | None:
    """Of the choices not yet tried, that with the fewest bytes within each goal's limit."""
    layers, dtypes = prices.bytes.shape
    usual = prices.bytes.sum(0).argmin()
    untidy = (np.arange(dtypes) != usual) * _TIDINESS / max(layers, 100)
    costs = prices.bytes / max(prices.bytes.min(1).sum(), 1) + untidy
    loads = _loads(prices.variances, limits)
    allowed: Array = np.asarray((loads <= 1).all(2)) & ~_barred(prices)
    # A recipe and its storage format are the same thing in a layer with no product.
    for one, other in combinations(np.argsort(prices.bytes.sum(0)), 2):
        same = (prices.bytes[:, one] == prices.bytes[:, other]) & prices.holds[one, other]
        if not same.any():
            continue
        same &= np.isclose(loads[:, one], loads[:, other], rtol=0.1, atol=1e-4).all(1)
        allowed[:, other] &= ~(same & allowed[:, one] & prices.holds[other, one])
    if not allowed.any(1).all():
        return None

    programme = _Programme(prices, costs, allowed, limits)
    for load in programme.loads:
        programme.solver.addConstr(load <= 1)
    for choice in tried:
        pairs = zip(programme.picks, choice, strict=True)
        same_picks = [row[dtype] for row, dtype in pairs if dtype != ANY]
        programme.solver.addConstr(programme.solver.qsum(same_picks) <= len(same_picks) - 1)
    return programme.solved()


def smallest(prices: Prices, sizes: Array) -> Choice:
    """By `sizes`, among the dtypes that do not overflow. Ties go to the smallest dtype overall."""
    keys = np.broadcast_arrays(sizes.sum(0), sizes, _barred(prices))
    return tuple(np.lexsort(keys, axis=1)[:, 0].tolist())


def most_accurate_within(prices: Prices, sizes: Array, most: float) -> Choice | None:
    """The choice with the least `load`, of those whose `sizes` add up to no more than `most`.

    Variances span more decades than the solver resolves, so each answer sets the next one's unit.
    """
    layers, dtypes = sizes.shape
    barred, choice = _barred(prices), smallest(prices, sizes)
    allowed = ~barred | barred.all(1, keepdims=True)
    if sizes[np.arange(layers), choice].sum() > most:
        return None
    for attempt in range(_MOST_RESCALINGS):
        unit = prices.load(choice) or 1.0
        own = sizes[np.arange(layers), choice]
        telling = (sizes == own[:, None]).sum(1) == 1  # elsewhere a recipe narrows nothing
        usual = np.bincount(choice, own * telling, dtypes).argmax()
        # Neither more rules nor more bits are worth having for next to nothing.
        waste = ((np.arange(dtypes) != usual) / max(layers, 100) + sizes / most) * _TIDINESS
        programme = _Programme(prices, waste, allowed, unit * prices.budgeted)
        solver, picks = programme.solver, programme.picks
        worst = solver.addVariable(obj=1)
        for load in programme.loads:
            solver.addConstr(load - worst <= 0)
        taken = (sizes[i, j] * picks[i][j] for i, j in np.argwhere(sizes))
        solver.addConstr(solver.qsum(taken) <= most)
        choice = programme.solved() or choice
        if attempt and prices.load(choice) > unit / 2:
            break
    return choice


def _loads(variances: Array, limits: Array) -> Array:
    return _steady(np.minimum(variances / limits, _HOPELESS))


def _steady(numbers: Array) -> Array:
    """To seven digits, which is the solver's own tolerance.

    Which of several equally good choices it finds turns on the last bits of what it is given, and
    those of a price differ between machines.
    """
    return numbers.astype(np.float32).astype(float)


def _barred(prices: Prices) -> Array:
    barred = np.zeros(prices.bytes.shape, bool)
    for place in prices.barred:
        barred[place] = True
    return barred


class _Programme:
    """Each layer picks one dtype. `loads` are the goals' variances, as parts of their `limits`."""

    def __init__(self, prices: Prices, costs: Array, allowed: Array, limits: Array) -> None:
        self.solver = solver = highspy.Highs()
        for option, value in {
            "output_flag": False,
            "threads": 1,
            "mip_rel_gap": _GAP,
            "mip_max_nodes": _NODES,
        }.items():
            solver.setOptionValue(option, value)
        self.picks = picks = [
            [solver.addIntegral(ub=int(ok), obj=cost) for ok, cost in zip(*row, strict=True)]
            for row in zip(allowed, _steady(costs), strict=True)
        ]
        for row in picks:
            solver.addConstr(solver.qsum(row) == 1)
        loads = _loads(prices.variances, limits)
        terms = [(loads[place], picks[place[0]][place[1]]) for place in np.ndindex(costs.shape)]
        for (writer, reader), variances in prices.reads.items():
            for dtype in np.flatnonzero(~prices.holds.all(1) & variances.any(1)):
                # At least 1 if the reader takes this dtype, and the writer one it does not hold.
                narrows = solver.addVariable(ub=1)
                held = (picks[writer][other] for other in np.flatnonzero(prices.holds[dtype]))
                solver.addConstr(narrows + solver.qsum(held) >= picks[reader][dtype])
                terms.append((_loads(variances[dtype], limits), narrows))
        self.loads = [
            solver.qsum(load[goal] * pick for load, pick in terms if load[goal] > 1e-8)
            for goal in range(len(limits))
        ]

    def solved(self) -> Choice | None:
        self.solver.run()
        solution, layers, dtypes = self.solver.getSolution(), len(self.picks), len(self.picks[0])
        if not solution.value_valid:
            return None
        values = np.array(solution.col_value[: layers * dtypes])
        return tuple(values.reshape(layers, dtypes).argmax(1).tolist())
