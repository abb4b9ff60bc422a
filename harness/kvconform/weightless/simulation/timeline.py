"""The caches and the queues over time."""

from .cores import SimulatedCore

_MOST_SAMPLES = 400


class TimelineSampler:
    """The longer a run gets, the farther apart its samples are."""

    def __init__(self, cores: list[SimulatedCore]) -> None:
        self._cores, self._interval_s = cores, 0.01
        self.due_s = 0.0
        self.samples: list[tuple[float, float, int, int]] = []

    def take(self, now: float) -> None:
        stats = [core.stats for core in self._cores if core.stats]
        running = sum(one.num_running_reqs for one in stats)
        waiting = max(sum(len(core.ledger.rows) for core in self._cores) - running, 0)
        self.samples.append(
            (now, sum(one.kv_cache_usage for one in stats) / len(self._cores), running, waiting)
        )
        if len(self.samples) > _MOST_SAMPLES:
            self.samples, self._interval_s = self.samples[::2], 2 * now / _MOST_SAMPLES
        self.due_s = now + self._interval_s
