"""From a run whose hits differ from the estimate to a small case that still shows it."""

import itertools
import os
import time
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass, replace
from pathlib import Path

import numpy as np

from kvconform.cases.case import Case
from kvconform.cases.deployment import SIZE_FLAGS, Deployment
from kvconform.cases.materialize import text_bodies
from kvconform.estimates.tiers import estimate_layout
from kvconform.estimates.vllm import blocks_held
from kvconform.models.profiles import PROFILE_SUFFIX, built_in_profiles
from kvconform.models.tokenizer import Tokenizer
from kvconform.support.outputs import write_text
from kvconform.support.seals import is_sealed, sealed
from kvconform.support.yaml_files import yaml_text
from kvconform.targets.masking import is_shareable
from kvconform.targets.passes import new_salt
from kvconform.targets.pool import Starter
from kvconform.targets.target import Target
from kvconform.traces.trace import Trace
from kvconform.traces.writer import mooncake_rows


@dataclass(frozen=True)
class Shrunk:
    trace: Trace
    deployment: Deployment


@dataclass(frozen=True)
class Shrinker:
    case: Case
    tokenizer: Tokenizer
    assumed_rules: str | None
    deadline: float

    def shrink(self, trace: Trace, target: Target, start: Starter | None) -> Shrunk | None:
        """None if the difference does not come back with generated text, or not in time."""
        layout = target.layout
        assert layout.num_blocks
        pinned = replace(
            self.case.deployment,
            block_size=layout.groups[0].block_size if layout.is_plain else self.case.deployment.block_size,
            num_blocks=layout.num_blocks,
            prefix_caching=layout.prefix_caching,
        )
        failing = self._failing_start(trace, target)
        if failing is None:
            return None
        # Showing an eviction takes enough requests to fill the cache, so a smaller cache takes fewer.
        usable = int(blocks_held(trace, layout.block_size).max()) * 5 // 4 + 1
        was_full = blocks_held(failing, layout.block_size).sum() >= layout.num_blocks
        if (
            start
            and layout.is_plain
            and was_full
            and usable < layout.num_blocks * 3 // 4
            and time.monotonic() < self.deadline
        ):
            length = min(usable * layout.block_size, layout.max_model_len or self.case.max_model_len)
            smaller = replace(pinned, num_blocks=usable + 1, max_model_len=length)
            with start(smaller) as ready:
                if (also_failing := self._failing_start(trace, ready())) is not None:
                    return Shrunk(self._drop_requests(also_failing, ready()), smaller)
        return Shrunk(self._drop_requests(failing, target), pinned)

    def _failing_start(self, trace: Trace, target: Target) -> Trace | None:
        """The requests up to the first that differs, sent as the written case will send them."""
        expected, salt = (
            estimate_layout(trace, target.layout, self.assumed_rules or target.version).per_request,
            new_salt(),
        )
        for index, body in enumerate(text_bodies(trace, self.tokenizer, 0, self.case.server_adds_bos)):
            if time.monotonic() > self.deadline:
                break
            if target.complete(body, salt).hit != expected[index]:
                return trace.select(np.arange(index + 1))
        return None

    def _drop_requests(self, trace: Trace, target: Target) -> Trace:
        return fewest_requests(trace, lambda fewer: self._failing_start(fewer, target), self.deadline)


def why_not_shrinkable(case: Case) -> str | None:
    return "leaving a request out would move others to another rank" if case.deployment.dp > 1 else None


def fewest_requests(trace: Trace, failing_start: Callable[[Trace], Trace | None], deadline: float) -> Trace:
    """Try without ever shorter stretches, until no single request can go."""
    stretch = max(len(trace) // 2, 1)
    while len(trace) > 1 and time.monotonic() < deadline:
        before, start = len(trace), 0
        while start < len(trace) - 1:
            kept = np.delete(np.arange(len(trace)), slice(start, min(start + stretch, len(trace) - 1)))
            if (smaller := failing_start(trace.select(kept))) is not None:
                trace = smaller
            elif time.monotonic() < deadline:
                start += stretch
            else:
                return trace
        if stretch == 1 and len(trace) == before:
            break
        stretch = max(stretch // 2, 1)
    return trace


def write_case(folder: Path, shrunk: Shrunk, case: Case, description: str, assumed_rules: str | None) -> Path:
    """Lengths and renumbered ids only: no text, no times, and no name from the user's trace."""
    profile, model = case.profile, case.profile.name
    if profile.path not in built_in_profiles().values():
        model += PROFILE_SUFFIX
        if not (profile.path and (folder / model).resolve() == profile.path.resolve()):
            model = _write_beside_others(
                folder, profile.name, PROFILE_SUFFIX, profile.as_document(folder)
            ).name
    engine = {key: getattr(shrunk.deployment, key) for key in (*SIZE_FLAGS, "prefix_caching")}
    flags = [flag for flag in shrunk.deployment.flags if not flag.is_false]
    words = [word for flag in flags if is_shareable(flag) for word in flag.words]
    if left_out := dict.fromkeys(flag.setting for flag in flags if not is_shareable(flag)):
        description += f" Left out, as their values may be private: {', '.join(left_out)}."
    engine |= {"args": words or None, "hardware": shrunk.deployment.hardware, "assume_rules": assumed_rules}
    rows = [
        {key: value for key, value in row.items() if key != "timestamp"}
        for row in mooncake_rows(shrunk.trace)
    ]
    document = {
        "version": 1,
        "description": description,
        "name": f"min-{case.id.removeprefix(profile.name + '-')}"[:64],
        "model": model,
        "kind": "trace",
        "tp": shrunk.deployment.tp,
        "snapshot": False,
        "server_adds_bos": case.server_adds_bos,
        "engine": {key: value for key, value in engine.items() if value is not None},
        "source": {"block_size": shrunk.trace.block_size, "requests": rows},
    }
    for name, tier in (("lmcache", shrunk.deployment.lmcache), ("offload", shrunk.deployment.offload)):
        if tier:
            document[name] = {key: value for key, value in asdict(tier).items() if value}
    return _write_beside_others(folder, case.id, ".min.yaml", document)


def _write_beside_others(folder: Path, stem: str, suffix: str, document: Mapping[str, object]) -> Path:
    """People edit these files. One that is not as we left it stays, and ours takes the next number."""
    names = itertools.chain([stem + suffix], (f"{stem}.{number}{suffix}" for number in itertools.count(2)))
    path = next(one for one in map(folder.joinpath, names) if not os.path.lexists(one) or is_sealed(one))
    write_text(path, sealed(yaml_text(document), "# {}"))
    return path
