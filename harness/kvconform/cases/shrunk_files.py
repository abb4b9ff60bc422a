"""Writing a shrunk case, which is a minimal reproduction of a failure, as a case file for a bug report."""

import itertools
import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from msgspec import to_builtins

from kvconform.cases.case import Case
from kvconform.cases.transfer_params import params_of
from kvconform.connectors.in_engine import TRANSFER_FLAG
from kvconform.deployments.deployment import SIZE_FLAGS, Deployment
from kvconform.flags.masking import MASK, is_shareable, mask_variables
from kvconform.flags.parsing import Flag
from kvconform.flags.variables import why_left_out
from kvconform.models.profiles import PROFILE_SUFFIX, built_in_profiles
from kvconform.support.documents import Document
from kvconform.support.outputs import write_text
from kvconform.support.seals import add_seal, is_sealed
from kvconform.support.yaml_files import yaml_text
from kvconform.traces.trace import Trace
from kvconform.traces.writer import mooncake_rows


@dataclass(frozen=True)
class ShrunkCase:
    """The smallest trace and deployment found that still reproduce a failure."""

    trace: Trace
    deployment: Deployment


def write_shrunk_case(
    folder: Path, shrunk: ShrunkCase, case: Case, description: str, assumed_rules: str | None
) -> Path:
    """Write a shrunk case as a case file in `folder`, and return its path.

    The file has only lengths and renumbered block ids, and no text or name from the user's trace. It has
    arrival times only if the case has a `load`.
    """
    profile, model = case.profile, case.profile.name
    if profile.path not in built_in_profiles().values():
        model += PROFILE_SUFFIX
        if not (profile.path and (folder / model).resolve() == profile.path.resolve()):
            model = _write_keeping_edited_files(
                folder, profile.name, PROFILE_SUFFIX, profile.as_document(folder)
            ).name
    pool, decode = shrunk.deployment, shrunk.deployment.decode if case.load else None
    flags = [*_flags_of(pool), *(_flags_of(decode) if decode else ())]
    if left_out := dict.fromkeys(flag.setting for flag in flags if not is_shareable(flag)):
        description += f" Flags left out because their values may be private: {', '.join(left_out)}."
    variables = mask_variables(shrunk.deployment.env)
    env = {name: value for name, value in variables.items() if value != MASK and not why_left_out(name)}
    rows = list(mooncake_rows(shrunk.trace))
    for index, (row, session) in enumerate(zip(rows, shrunk.trace.sessions.tolist(), strict=True)):
        row |= params_of(shrunk.trace, index)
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
        "snapshot": False,
        "server_adds_bos": case.server_adds_bos,
        **_pool_keys(pool, assume_rules=assumed_rules, env=env or None),
        "source": {"block_size": shrunk.trace.block_size, "requests": rows},
    }
    if case.load:
        document |= {"load": case.load.as_document(), "seed": case.seed}
    if pool.dp > 1:
        document["routing"] = "balancer" if case.uses_dp_balancer else "pinned"
    if decode:
        document["decode_pool"] = _pool_keys(decode)
    return _write_keeping_edited_files(folder, case.id, ".min.yaml", document)


def _flags_of(pool: Deployment) -> list[Flag]:
    flags = [flag for flag in pool.flags if not flag.is_false]
    if pool.connector and pool.connector.transfer_config:
        flags.append(Flag(TRANSFER_FLAG, (pool.connector.transfer_config,)))
    return flags


def _pool_keys(pool: Deployment, **engine_keys: object) -> Document:
    """Return the keys of a case file that describe one pool's engines, with further keys for `engine`."""
    engine = {key: getattr(pool, key) for key in (*SIZE_FLAGS, "prefix_caching")}
    words = [word for flag in _flags_of(pool) if is_shareable(flag) for word in flag.words]
    engine |= {"args": words or None, "hardware": to_builtins(pool.hardware), **engine_keys}
    keys: Document = {
        "tp": pool.tp,
        "engine": {key: value for key, value in engine.items() if value is not None},
    }
    if pool.dp > 1:
        keys["dp"] = pool.dp
    if pool.external_ranks > pool.dp:
        keys["external_dp"] = pool.external_ranks
    if connector := pool.connector:
        connector_keys = {
            key: value
            for key in ("gib", "num_tokens", "num_chunks", "transfer_mode")
            if (value := getattr(connector, key))
        }
        if connector.args:
            connector_keys["args"] = list(connector.args)
        if connector_keys or connector.kind.has_own_server:
            keys[connector.kind.key] = connector_keys
    return keys


def _write_keeping_edited_files(folder: Path, stem: str, suffix: str, document: Mapping[str, object]) -> Path:
    """Write a YAML file without overwriting the user's work, and return its path.

    If a file of that name was edited, or was not written by kvconform, the new file gets the next number.
    """
    names = itertools.chain([stem + suffix], (f"{stem}.{number}{suffix}" for number in itertools.count(2)))
    path = next(
        candidate
        for candidate in map(folder.joinpath, names)
        if not os.path.lexists(candidate) or is_sealed(candidate)
    )
    write_text(path, add_seal(yaml_text(document), "# {}"))
    return path
