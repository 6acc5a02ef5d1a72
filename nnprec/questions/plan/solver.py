"""Chooses a dtype for each layer, as a mixed-integer linear programme."""

from collections.abc import Iterable
from itertools import combinations

import highspy
import numpy as np

from nnprec.numerics.arrays import Array
from nnprec.questions.plan.prices import Choice, Prices

ANY = -1  # in a choice that was tried: another dtype here alone makes no new choice

_GAP = 1e-3
_NODES = 2000  # a limit in work, not in time, so that the answer is the same everywhere
_TIDINESS = 1e-2  # of the least cost, spread over the layers: worth paying for a shorter plan
_HOPELESS = 1e6


def most_accurate(prices: Prices) -> Choice:
    """A layer in which every dtype overflows takes the one that it does best in."""
    penalty = np.zeros(prices.bytes.shape)
    for place in prices.barred:
        penalty[place] = np.inf
    ranks = np.argsort(np.argsort(prices.variances.sum((0, 2))))
    return tuple(np.lexsort(np.broadcast_arrays(ranks, penalty), axis=1)[:, 0].tolist())


def cheapest(prices: Prices, limits: Array, tried: Iterable[Choice]) -> Choice | None:
    """Of the choices not yet tried, that with the fewest bytes within each goal's limit."""
    layers, dtypes = prices.bytes.shape
    usual = prices.bytes.sum(0).argmin()
    untidy = (np.arange(dtypes) != usual) * _TIDINESS / max(layers, 100)
    costs = prices.bytes / max(prices.bytes.min(1).sum(), 1) + untidy
    loads = np.minimum(prices.variances / limits, _HOPELESS)
    allowed: Array = np.asarray((loads <= 1).all(2))
    for place in prices.barred:
        allowed[place] = False
    # A recipe and its storage format are the same thing in a layer with no product.
    for one, other in combinations(np.argsort(prices.bytes.sum(0)), 2):
        same = (prices.bytes[:, one] == prices.bytes[:, other]) & prices.holds[one, other]
        same &= np.isclose(loads[:, one], loads[:, other], rtol=0.1, atol=1e-4).all(1)
        allowed[:, other] &= ~(same & allowed[:, one] & prices.holds[other, one])
    if not allowed.any(1).all():
        return None

    solver = highspy.Highs()
    for option, value in {
        "output_flag": False,
        "threads": 1,
        "mip_rel_gap": _GAP,
        "mip_max_nodes": _NODES,
    }.items():
        solver.setOptionValue(option, value)
    picks = [
        [
            solver.addIntegral(ub=int(allowed[layer, dtype]), obj=costs[layer, dtype])
            for dtype in range(dtypes)
        ]
        for layer in range(layers)
    ]
    for row in picks:
        solver.addConstr(solver.qsum(row) == 1)
    terms = [(loads[place], picks[place[0]][place[1]]) for place in np.ndindex(costs.shape)]
    for (writer, reader), variances in prices.reads.items():
        for dtype in np.flatnonzero(~prices.holds.all(1) & variances.any(1)):
            # At least 1 if the reader takes this dtype and the writer one that it does not hold.
            narrows = solver.addVariable(ub=1)
            held = (picks[writer][other] for other in np.flatnonzero(prices.holds[dtype]))
            solver.addConstr(narrows + solver.qsum(held) >= picks[reader][dtype])
            terms.append((np.minimum(variances[dtype] / limits, _HOPELESS), narrows))
    for goal in range(len(limits)):
        felt = (load[goal] * pick for load, pick in terms if load[goal] > 1e-8)
        solver.addConstr(solver.qsum(felt) <= 1)
    for choice in tried:
        same_picks = [row[dtype] for row, dtype in zip(picks, choice, strict=True) if dtype != ANY]
        solver.addConstr(solver.qsum(same_picks) <= len(same_picks) - 1)
    solver.run()
    if not solver.getSolution().value_valid:
        return None
    values = np.array(solver.getSolution().col_value[: layers * dtypes])
    return tuple(values.reshape(layers, dtypes).argmax(1).tolist())
