"""The loop and its stopping rule, over a scripted space in which nothing is simulated."""

from types import SimpleNamespace

import numpy as np

from nnprec.questions.plan.search import Attempt, PlanSearch, Space


class Scripted(Space):
    """A choice is (cost, 0), or (cost, cost) if it is a single. It passes from `least` up."""

    def __init__(self, costs, least, singles=(), fallback=1000):
        self.costs, self.least, self.plain, self.safest = costs, least, singles, fallback
        self.learnt = []

    def find(self, confirmer):
        search = PlanSearch(self, confirmer)
        search.run()
        return [cost for cost, _ in search.tried], search.best and search.best.choice[0]

    def precision_of(self, choice):
        return None

    def singles(self):
        return [(cost, cost) for cost in self.plain]

    def proposals(self, search):
        return ((cost, 0) for cost in self.costs)

    def fallback(self):
        return self.safest, self.safest

    def priced_cost(self, choice):
        return choice[0]

    def measured_cost(self, attempt):
        return attempt.choice[0]

    def judged(self, choice, *_):
        return Attempt(choice, None, None, None, [], np.array([choice[0] - self.least]))

    def learn_from(self, miss):
        self.learnt.append(miss.choice[0])


def searched(space):
    """The costs that were tried, and the plan's."""
    return space.find(SimpleNamespace(run=lambda _: (None, None)))


def test_singles_come_first_and_end_at_the_first_that_passes():
    space = Scripted([150], least=120, singles=[100, 200, 400])
    assert searched(space) == ([100, 200, 150], 150)
    assert space.learnt == [100]


def test_a_choice_that_promises_too_little_is_passed_over():
    assert searched(Scripted([1000, 990, 1100, 980], least=0)) == ([1000, 980], 980)


def test_six_attempts_are_enough_once_a_mix_has_passed():
    assert searched(Scripted([500, *range(100, 200)], least=500)) == ([500, *range(100, 105)], 500)


def test_there_are_twelve_while_only_a_single_has():
    tried, plan = searched(Scripted(range(100, 200), least=500, singles=[500]))
    assert (len(tried), plan) == (12, 500)


def test_the_fallback_is_tried_when_the_attempts_have_run_out():
    assert searched(Scripted(range(100, 200), least=500)) == ([*range(100, 112), 1000], 1000)
    assert searched(Scripted([100], least=2000)) == ([100, 1000], None)


def test_proposals_go_on_from_a_fallback_that_passes():
    class Anchored(Scripted):
        def proposals(self, search):
            return super().proposals(search) if search.attempts else iter([None])

    assert searched(Anchored([600], least=500)) == ([1000, 600], 600)
