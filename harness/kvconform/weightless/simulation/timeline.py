"""Samples the cache usage and the queue lengths over a simulated run."""

from .cores import SimulatedCore

_MAX_SAMPLES = 400


class TimelineSampler:
    """Takes a bounded number of samples of the cores, spaced farther apart as the run gets longer."""

    def __init__(self, cores: list[SimulatedCore]) -> None:
        self._cores = cores
        self._interval_s = 0.01
        self.due_s = 0.0
        self.samples: list[tuple[float, float, int, int]] = []

    def take_sample(self, now: float) -> None:
        stats = [core.stats for core in self._cores if core.stats]
        running = sum(core_stats.num_running_reqs for core_stats in stats)
        waiting = max(sum(len(core.ledger.results) for core in self._cores) - running, 0)
        usage = sum(core.cache_usage for core in self._cores) / len(self._cores)
        self.samples.append((now, usage, running, waiting))
        if len(self.samples) > _MAX_SAMPLES:
            self.samples = self.samples[::2]
            self._interval_s = 2 * now / _MAX_SAMPLES
        self.due_s = now + self._interval_s
