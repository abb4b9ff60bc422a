"""Writes a first cases/ folder, whose checks pass without any edits."""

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
# What blocks `kvconform gate`. It also blocks if a check newly fails or is gone, or if a dataset changed.
version: 1

# A case blocks if its prefill tokens grow by more than this percentage, unless it has `cost: advisory`.
max_prefill_percent: 1

tolerances:
#  - {{case: "*-churn", max_prefill_percent: 5}}

# Engine behaviours that you depend on. A change in one of them blocks.
depends_on:
#  - details_without_hit

# Changes that you accept. An entry applies while the new release is in its version range.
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


def refuse_nonempty_folder(folder: Path) -> None:
    """Raise InputError unless the folder is absent or empty."""
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise InputError(
            f"{folder}: this path already exists, and is not an empty folder. Name another folder."
        )


def write_starter(
    folder: Path, user_deployment: UserDeployment, user_cases: dict[str, Document], tokenizer: Tokenizer
) -> list[str]:
    """Write the user's cases, the general cases, their snapshots and a policy, and return the case ids.

    If the user's cases include no served sample, the general chat case gets the deployment's flags.
    """
    profile = user_deployment.profile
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
    # A deployment without LMCache gets no LMCache case, or every verdict would list it as not covered.
    may_have_lmcache = not user_deployment.engine_keys or user_deployment.engine().deployment.needs_lmcache
    starters = _STARTERS | ({"lmcache": _LMCACHE_STARTER} if may_have_lmcache else {})
    specs = {name: spec | {"cost": "advisory"} for name, spec in starters.items()} | user_cases
    if user_deployment.engine_keys and "own" not in user_cases:
        specs["chat"] = specs["chat"] | {"engine": user_deployment.engine_keys}
    for name, spec in specs.items():
        files[f"{name}.yaml"] = f"# yaml-language-server: $schema={_SCHEMA}\n" + yaml_text(
            {"version": 1, "model": model} | spec, block=True
        )

    # The folder is staged beside its final place, so that relative paths mean the same in both.
    with atomic_folder(folder) as staging, scratch_folder() as scratch:
        for name, text in files.items():
            write_text(staging / name, text)
        cases = load_cases([staging])
        for case in cases:
            if CaseResource.FOLDER not in case.resources:
                continue
            workload = load_workload(case, TraceAccess(), lambda: tokenizer)
            materialize_case(case, workload, tokenizer, Path(scratch, case.id))
            write_text(snapshot_path(case), snapshot_text(case, CaseFolder(Path(scratch, case.id))))
    return [case.id for case in cases]
