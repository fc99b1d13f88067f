"""Stepping aside, on a clock that only the cache and the model move."""

import numpy as np
import pytest

from shared_core.stages.cache.bypass import STINT_ROWS, Bypass


class World:
    """A model, and a cache that costs 1 a row and answers `hit_rate` of them."""

    def __init__(self, call_cost, row_cost):
        self.now, self.hit_rate, self.turn = 0.0, 0.0, 0
        self.call_cost, self.row_cost = call_cost, row_cost
        self.bypass = Bypass(self, STINT_ROWS, lambda: self.now)

    def model(self, _, rows):
        self.now += self.call_cost + self.row_cost * len(rows)

    def fill(self, batch, rows, on_miss):
        self.now += len(rows)
        self.turn += len(rows)
        if len(missed := rows[(rows + self.turn) % 10 >= 10 * self.hit_rate]):
            on_miss(batch, missed)

    def stats(self):
        return {}

    def cost(self, size, rows):
        """The time for some traffic, over the bare model's."""
        start, batch = self.now, np.arange(size)
        for _ in range(rows // size):
            self.bypass.fill(None, batch, self.model)
        return (self.now - start) / (rows // size * (self.call_cost + self.row_cost * size))


@pytest.mark.parametrize(("size", "row_cost"), [(20, 1), (20, 5), (250, 0.5)])
def test_case_19_it_steps_aside_and_comes_back(size, row_cost):
    world = World(0, row_cost)
    world.cost(size, 100_000)
    assert world.cost(size, 600_000) < 1.03
    world.row_cost, world.hit_rate = 10, 0.9
    world.cost(size, 300_000)
    assert world.cost(size, 100_000) < 0.25


def test_hits_that_save_no_call_do_not_count():
    world = World(call_cost=300, row_cost=0.1)
    world.hit_rate = 0.5
    assert world.cost(30, 300_000) < 1.03


@pytest.mark.parametrize(("row_cost", "hit_rate"), [(1000, 0), (10, 0.5)])
def test_it_stays_while_it_is_cheap_or_plainly_pays(row_cost, hit_rate):
    world = World(0, row_cost)
    world.hit_rate = hit_rate
    world.cost(1, 10_000)
    assert world.bypass.stats() == {"bypassed": 0, "bypassing": False}
