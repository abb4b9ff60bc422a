"""The points of a sweep, which are the cases under load with their varied settings, and their names."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from kvconform.records.load import LoadMetrics, LoadRecord
from kvconform.records.record import CaseRecord


@dataclass(frozen=True, eq=False)
class SweepPoint:
    """A case under load, or one variation of it in a sweep, that ran to its end."""

    case: str
    variation: Mapping[str, str | int | float]
    record: CaseRecord
    guess_end: str | None = None
    """The end of a guessed cache size that the case has, which is also the end of its id."""

    @property
    def name(self) -> str:
        return ", ".join(filter(None, [self.case, self.settings_text(self.variation)]))

    def settings_text(self, names: Iterable[str]) -> str:
        """Return these varied settings with their values, as in "scale 2, replicas 4"."""
        return ", ".join(f"{name} {self.variation[name]}" for name in names)

    @property
    def load(self) -> LoadRecord:
        assert self.record.load
        return self.record.load

    @property
    def first_run(self) -> LoadMetrics:
        return self.load.runs[0]

    @property
    def hit_percent(self) -> float:
        return 100 * self.first_run.hit_tokens / self.first_run.prompt_tokens

    @property
    def tier_tokens(self) -> int | None:
        """Return the capacity of the tier behind the GPU's cache, or None if there is no such tier."""
        tiers = self.record.layout.tiers if self.record.layout else ()
        return tiers[0].chunk_size * (tiers[0].num_chunks or 0) if tiers else None

    @property
    def ideal_percent(self) -> float:
        return 100 * (self.record.ideal_hit_tokens or 0) / self.first_run.prompt_tokens

    @property
    def users_asked(self) -> int | None:
        return self.load.settings.at_scale().users

    @property
    def lacks_users(self) -> bool:
        """Return whether fewer users ran than the case asks for."""
        return bool(self.first_run.users and self.users_asked and self.first_run.users < self.users_asked)


def points_in(cases: Mapping[str, CaseRecord]) -> list[SweepPoint]:
    return [SweepPoint(name, {}, case) for name, case in cases.items() if case.load]


def varied_settings(points: Sequence[SweepPoint]) -> list[str]:
    """Return the settings that have several values among these points, in the order of --vary."""
    names = points[0].variation if points else ()
    return [name for name in names if len({point.variation[name] for point in points}) > 1]


def short_name(point: SweepPoint, points: Sequence[SweepPoint]) -> str:
    """Return as much of a point's name as tells it from the other points. That is "" if it is alone."""
    case = point.case if any(other.case != point.case for other in points) else ""
    return ", ".join(filter(None, [case, point.settings_text(varied_settings(points))]))


def place_phrase(point: SweepPoint, points: Sequence[SweepPoint]) -> str:
    """Return a phrase that names a point, such as "on chat" or "with replicas 4"."""
    name = short_name(point, points) or point.case
    return f"{'on' if name.startswith(point.case) else 'with'} {name}"
