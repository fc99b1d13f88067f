"""The automatic bypass, on a fake clock that only the cache and the model advance."""

import numpy as np
import pytest

from shared_core.stages.cache.bypass import PERIOD_ROWS, Bypass


class Simulation:
    """A fake model, and a fake cache that takes 1 second per row and answers `hit_rate` of them."""

    def __init__(self, call_cost, row_cost):
        self.now, self.hit_rate, self.rows_seen = 0.0, 0.0, 0
        self.call_cost, self.row_cost = call_cost, row_cost
        self.bypass = Bypass(self, PERIOD_ROWS, lambda: self.now)

    def model(self, _, rows):
        self.now += self.call_cost + self.row_cost * len(rows)

    def fill(self, batch, rows, on_miss):
        self.now += len(rows)
        self.rows_seen += len(rows)
        if len(missed := rows[(rows + self.rows_seen) % 10 >= 10 * self.hit_rate]):
            on_miss(batch, missed)

    def stats(self):
        return {}

    def relative_time(self, size, rows):
        """Run some traffic, and return its time relative to the model without a cache."""
        start, batch = self.now, np.arange(size)
        for _ in range(rows // size):
            self.bypass.fill(None, batch, self.model)
        return (self.now - start) / (rows // size * (self.call_cost + self.row_cost * size))


@pytest.mark.parametrize(("size", "row_cost"), [(20, 1), (20, 5), (250, 0.5)])
def test_a_slow_cache_is_bypassed_until_it_saves_time_again(size, row_cost):
    simulation = Simulation(0, row_cost)
    simulation.relative_time(size, 100_000)
    assert simulation.relative_time(size, 600_000) < 1.03
    simulation.row_cost, simulation.hit_rate = 10, 0.9
    simulation.relative_time(size, 300_000)
    assert simulation.relative_time(size, 100_000) < 0.25


def test_the_cache_is_bypassed_if_its_hits_save_no_model_calls():
    simulation = Simulation(call_cost=300, row_cost=0.1)
    simulation.hit_rate = 0.5
    assert simulation.relative_time(30, 300_000) < 1.03


@pytest.mark.parametrize(("row_cost", "hit_rate"), [(1000, 0), (10, 0.5)])
def test_a_cheap_or_clearly_worthwhile_cache_is_never_bypassed(row_cost, hit_rate):
    simulation = Simulation(0, row_cost)
    simulation.hit_rate = hit_rate
    simulation.relative_time(1, 10_000)
    assert simulation.bypass.stats() == {"bypassed": 0, "bypassing": False}
