"""A first cases/ folder that passes as it is."""

from pathlib import Path

from kvconform.cases.case import CaseResource
from kvconform.cases.downloads import TraceAccess
from kvconform.cases.folder import CaseFolder
from kvconform.cases.loading import DEVIATIONS_FILE, POLICY_FILE, load_cases
from kvconform.cases.materialize import materialize_case
from kvconform.cases.snapshot import snapshot_path, snapshot_text
from kvconform.cases.workload import load_workload
from kvconform.errors import InputError
from kvconform.models.profiles import PROFILE_SUFFIX, built_in_profiles
from kvconform.models.tokenizer import Tokenizer
from kvconform.onboarding.user_deployment import UserDeployment
from kvconform.options import PYTEST_SWITCH
from kvconform.support.directories import SCHEMAS
from kvconform.support.documents import Document
from kvconform.support.outputs import atomic_folder, write_text
from kvconform.support.scratch import scratch_folder
from kvconform.support.yaml_files import yaml_text

_SCHEMA = "case.schema.json"
_POLICY_SCHEMA = "policy.schema.json"
_STARTERS: dict[str, Document] = {
    "short": {
        "description": "Short prompts that share nothing, at a steady rate.",
        "kind": "fixed",
        "input_tokens": 256,
        "output_tokens": 32,
        "requests": 32,
        "per_gpu_rate": 8,
    },
    "chat": {
        "description": "Conversations under one system prompt, on the engine's defaults.",
        "kind": "trace",
        "source": {"generator": "chat", "seed": 1},
    },
    "churn": {
        "description": "Repeats in a cache that is too small for them, to check eviction.",
        "kind": "trace",
        "source": {"generator": "churn", "seed": 1},
        "engine": {"block_size": 16, "num_blocks": 200, "max_model_len": 1024},
    },
}
_LMCACHE_STARTER: Document = {
    "description": "With --lmcache: every hit must come from LMCache, also after vLLM restarts.",
    "kind": "trace",
    "source": {"generator": "chat", "seed": 1, "prefix_tokens": 256, "turn_tokens": 300},
    "engine": {"block_size": 16, "prefix_caching": False},
    "lmcache": {},
}
_NO_DEVIATIONS = """\
# Failures to expect, for --known-deviations. The list is strict: an entry whose check passes fails the run.
# An entry looks like this:
#
#   - check: test_hits_equal_the_estimate
#     case: "*-churn"
#     vllm: ">=0.20,<0.23"
#     reason: Why this is accepted.
version: 1
deviations: []
"""
_POLICY = f"""\
# yaml-language-server: $schema={_POLICY_SCHEMA}
# What blocks `kvconform gate`. A check that now fails or is gone, and a changed dataset, block too.
version: 1

# A case blocks when it prefills over this many percent more tokens, unless it has `cost: advisory`.
max_prefill_percent: 1

tolerances:
#  - {{case: "*-churn", max_prefill_percent: 5}}

# Behaviours whose change blocks.
depends_on:
#  - details_without_hit

# Changes to let through. The range is of the new release.
accepted:
#  - change: "hits:*-chat"
#    reason: Larger blocks decode faster.
#    max_prefill_percent: 12
#    vllm: ">=0.34,<0.36"
"""
_PYTEST_SWITCH_TEXT = """\
While this file exists, `pytest` runs kvconform's checks on the cases in this folder, beside your own tests.
Delete it to run them only with `kvconform test`.
"""


def refuse_taken(folder: Path) -> None:
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise InputError(f"{folder}: already there and not empty. Name another folder.")


def write_starter(
    folder: Path, team: UserDeployment, own: dict[str, Document], tokenizer: Tokenizer
) -> list[str]:
    """Returns the new cases' ids. Without a served case of the team's own, the chat case has its flags."""
    profile = team.profile
    files = {
        _SCHEMA: (SCHEMAS / _SCHEMA).read_text(),
        _POLICY_SCHEMA: (SCHEMAS / _POLICY_SCHEMA).read_text(),
        DEVIATIONS_FILE: _NO_DEVIATIONS,
        POLICY_FILE: _POLICY,
        PYTEST_SWITCH: _PYTEST_SWITCH_TEXT,
    }
    model = profile.name
    if profile.path not in built_in_profiles().values():
        model += PROFILE_SUFFIX
        files[model] = yaml_text(profile.as_document(folder), block=True)
    # Else each verdict on a deployment without LMCache would name that case as not covered.
    may_have_lmcache = not team.keys or team.engine().deployment.needs_lmcache
    starters = _STARTERS | ({"lmcache": _LMCACHE_STARTER} if may_have_lmcache else {})
    specs = {name: spec | {"cost": "advisory"} for name, spec in starters.items()} | own
    if team.keys and "own" not in own:
        specs["chat"] = specs["chat"] | {"engine": team.keys}
    for name, spec in specs.items():
        files[f"{name}.yaml"] = f"# yaml-language-server: $schema={_SCHEMA}\n" + yaml_text(
            {"version": 1, "model": model} | spec, block=True
        )

    # Built beside its final place, so that relative paths mean the same there.
    with atomic_folder(folder) as staging, scratch_folder() as scratch:
        for name, text in files.items():
            write_text(staging / name, text)
        cases = load_cases([staging])
        for case in (one for one in cases if CaseResource.FOLDER in one.resources):
            workload = load_workload(case, TraceAccess(), lambda: tokenizer)
            materialize_case(case, workload, tokenizer, Path(scratch, case.id))
            write_text(snapshot_path(case), snapshot_text(case, CaseFolder(Path(scratch, case.id))))
    return [case.id for case in cases]
