"""Engines that one command installs for itself, and removes as the disk fills."""

from dataclasses import dataclass, field

from kvconform.errors import InputError
from kvconform.gating.sides import EngineSide
from kvconform.installation import environments
from kvconform.support.progress import say


@dataclass
class InstalledEnvironments:
    """The environments that this command installed. No other is ever removed."""

    ours: list[str] = field(default_factory=list)

    def make_room_for(self, engine: EngineSide) -> None:
        assert engine.vllm
        if not environments.is_installed(engine.vllm, engine.lmcache):
            while self.ours and environments.free_gb() < environments.FIRST_GB:
                self._remove(self.ours[0])
            self.track(engine)

    def track(self, *engines: EngineSide) -> None:
        """Count these among its own if they are not installed now, since a rerun may install them again."""
        for engine in engines:
            assert engine.vllm
            name = environments.name_of(engine.vllm, engine.lmcache)
            if name not in self.ours and not environments.is_installed(engine.vllm, engine.lmcache):
                self.ours.append(name)

    def keep_only(self, *engines: EngineSide) -> None:
        kept = {environments.name_of(one.vllm, one.lmcache) for one in engines if one.vllm}
        for name in [name for name in self.ours if name not in kept]:
            self._remove(name)

    def _remove(self, name: str) -> None:
        self.ours.remove(name)
        try:
            environments.remove(name)
            say(f"removed the environment {name}")
        except InputError:  # its install failed, or another run has taken it up
            pass
