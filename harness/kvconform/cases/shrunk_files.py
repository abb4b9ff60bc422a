"""A shrunk case as a file that can go into a bug report."""

import itertools
import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from msgspec import to_builtins

from kvconform.cases.case import Case
from kvconform.connectors.in_engine import TRANSFER_FLAG
from kvconform.deployments.deployment import SIZE_FLAGS, Deployment
from kvconform.flags.masking import MASK, is_shareable, masked_variables
from kvconform.flags.parsing import Flag
from kvconform.flags.variables import why_left_out
from kvconform.models.profiles import PROFILE_SUFFIX, built_in_profiles
from kvconform.support.outputs import write_text
from kvconform.support.seals import is_sealed, sealed
from kvconform.support.yaml_files import yaml_text
from kvconform.traces.trace import Trace
from kvconform.traces.writer import mooncake_rows


@dataclass(frozen=True)
class ShrunkCase:
    trace: Trace
    deployment: Deployment


def write_case(
    folder: Path, shrunk: ShrunkCase, case: Case, description: str, assumed_rules: str | None
) -> Path:
    """Lengths and renumbered ids only: no text or name from the user's trace, and times only for a load."""
    profile, model = case.profile, case.profile.name
    if profile.path not in built_in_profiles().values():
        model += PROFILE_SUFFIX
        if not (profile.path and (folder / model).resolve() == profile.path.resolve()):
            model = _write_beside_others(
                folder, profile.name, PROFILE_SUFFIX, profile.as_document(folder)
            ).name
    engine = {key: getattr(shrunk.deployment, key) for key in (*SIZE_FLAGS, "prefix_caching")}
    flags = [flag for flag in shrunk.deployment.flags if not flag.is_false]
    if (tier := shrunk.deployment.tier) and tier.config:
        flags.append(Flag(TRANSFER_FLAG, (tier.config,)))
    words = [word for flag in flags if is_shareable(flag) for word in flag.words]
    if left_out := dict.fromkeys(flag.setting for flag in flags if not is_shareable(flag)):
        description += f" Left out, as their values may be private: {', '.join(left_out)}."
    engine |= {
        "args": words or None,
        "hardware": to_builtins(shrunk.deployment.hardware),
        "assume_rules": assumed_rules,
    }
    variables = masked_variables(shrunk.deployment.env)
    engine["env"] = {
        name: value for name, value in variables.items() if value != MASK and not why_left_out(name)
    } or None
    rows = list(mooncake_rows(shrunk.trace))
    for row, session in zip(rows, shrunk.trace.sessions.tolist(), strict=True):
        if case.load:
            row["session_id"] = session
        else:
            del row["timestamp"]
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
    if case.load:
        document |= {"load": case.load.as_document(), "seed": case.seed}
    if shrunk.deployment.dp > 1:
        document |= {"dp": shrunk.deployment.dp, "routing": "balancer" if case.is_balanced else "pinned"}
    if tier:
        sizes = {
            key: value
            for key in ("gib", "num_tokens", "num_chunks", "transfer_mode")
            if (value := getattr(tier, key))
        } | ({"args": list(tier.args)} if tier.args else {})
        document |= {tier.kind.key: sizes} if sizes or tier.kind.has_own_server else {}
    return _write_beside_others(folder, case.id, ".min.yaml", document)


def _write_beside_others(folder: Path, stem: str, suffix: str, document: Mapping[str, object]) -> Path:
    """People edit these files. One that is not as we left it stays, and ours takes the next number."""
    names = itertools.chain([stem + suffix], (f"{stem}.{number}{suffix}" for number in itertools.count(2)))
    path = next(one for one in map(folder.joinpath, names) if not os.path.lexists(one) or is_sealed(one))
    write_text(path, sealed(yaml_text(document), "# {}"))
    return path
