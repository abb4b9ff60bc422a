"""Who is blamed for a failure, and how that affects the verdict. tests/real uses an edited real release."""

import json
import subprocess
import sys

import pytest

from kvconform.errors import HarnessFailure, ReleaseFailure, UnknownFlag
from kvconform.flags.parsing import parse_flags
from kvconform.processes.failures import FailureNotes
from kvconform.releases import TESTED_VLLM, is_newer_than_known_rules
from kvconform.weightless import failures
from records import check, hits, run_record, typed

CASE = "m-trace-c"
SERVED = {"flags": [], "notes": [], "settings": {}, "rules": "1"}


def test_the_modules_that_call_vllm_exist():
    assert [path for path in failures._CALLERS_OF_VLLM if not path.exists()] == []


@pytest.mark.parametrize(
    ("file", "code", "kind", "reason"),
    [
        (
            "vllm/config/model.py",
            "raise ValueError('too long. It may hurt CUDA.')",
            ReleaseFailure,
            "too long",
        ),
        ("vllm/v1/core/pool.py", "assert False", ReleaseFailure, "AssertionError in <module>"),
        ("vllm/v1/core/pool.py", "import flashinfer", HarnessFailure, "flashinfer"),
        ("vllm/v1/core/pool.py", "raise RuntimeError('No CUDA GPUs')", HarnessFailure, "No CUDA"),
        ("vllm/v1/serial_utils.py", "raise NotImplementedError('warm')", HarnessFailure, "warm"),
        ("vllm/v1/core/pool.py", "hooks.Hook('', False, None).lacking", HarnessFailure, "lacking"),
        ("vllm/v1/core/pool.py", "hooks.require(int, 'renamed')", HarnessFailure, "renamed"),
        (
            "vllm/cli.py",
            "ArgumentParser().parse_args(['--users-flag=s3cret'])",
            UnknownFlag,
            "--users-flag=[masked]",
        ),
        (
            "vllm/v1/core/pool.py",
            "with hooks.hook('lost', True): 1 / 0\nraise ValueError",
            HarnessFailure,
            '"lost"',
        ),
        ("vllm/cli.py", "ArgumentParser().parse_args(['--added-flag'])", HarnessFailure, "--added-flag"),
        ("vllm/v1/core/pool.py", "raise OSError('no space')", type(None), ""),
        (
            "kvconform_weightless/x.py",
            "raise failures.SilentEngineFault('recomputes')",
            ReleaseFailure,
            "recomputes",
        ),
        (
            "vllm/kv_connector/x.py",
            "raise ImportError('moved', name='lmcache.moved')",
            ReleaseFailure,
            "moved",
        ),
        ("site-packages/codec/__init__.py", "raise RuntimeError('no FFmpeg')", type(None), ""),
        ("site-packages/vllm/config.py", "raise RuntimeError('refused')", ReleaseFailure, "refused"),
    ],
)
def test_a_failed_start_is_blamed_by_where_it_was_raised(tmp_path, file, code, kind, reason):
    script = f"""
from argparse import ArgumentParser
from kvconform.weightless import failures, hooks
with failures.recording_errors():
    exec(compile({code!r}, "/site/{file}", "exec"))
"""
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True)
    found = FailureNotes("vLLM 9", tmp_path, parse_flags("--users-flag s3cret", None)).startup_error("")
    assert (type(found), reason in str(found)) == (kind, True), found


@pytest.fixture
def verdict(cli, tmp_path, monkeypatch):
    """Return a function that gates two sample records after `edit` has changed them."""
    monkeypatch.chdir(tmp_path)

    def run(edit, *arguments, whole=False):
        records = run_record(CASE, "m-trace-d"), run_record(CASE, "m-trace-d")
        edit(*records)
        for name, record in zip(("a.json", "b.json"), records, strict=True):
            (tmp_path / name).write_text(json.dumps(record))
        result = cli("gate", "a.json", "b.json", *arguments)
        assert result.out, result.err
        return result.status, result.out if whole else result.out.partition("\n")[0]

    return run


def end(record, outcome, blame, message="the cause", checks=1):
    for one in record["checks"][:checks]:
        one |= {"outcome": outcome, "blame": blame, "message": message}


def never_ran(record, blame, outcome="error"):
    end(record, outcome, blame, checks=2)
    record["cases"][CASE] = {"model": "m"}


@pytest.mark.parametrize("outcome", ["error", "skipped"])
@pytest.mark.parametrize("name", ["test_x", f"test_x[{CASE}]"])
def test_a_check_that_kvconform_cannot_run_is_inconclusive_until_it_is_waived(verdict, outcome, name):
    status, headline = verdict(lambda _, new: end(new, outcome, "kvconform"))
    assert (status, headline.endswith("which is not vLLM's fault: the cause.")) == (2, True)
    status, headline = verdict(lambda _, new: end(new, outcome, "kvconform"), "--accept", name)
    assert (status, headline.endswith("1 check was waived.")) == (0, True)


@pytest.mark.parametrize(
    ("blame", "lost_in", "status", "effect"),
    [("kvconform", CASE, 1, "BLOCKING"), (None, "m-trace-d", 1, "BLOCKING"), (None, CASE, 2, "in doubt")],
    ids=["a check that kvconform cannot run", "an error in another case", "an error in the same case"],
)
def test_lost_hits_block_unless_a_gap_could_explain_them(verdict, blame, lost_in, status, effect):
    def edit(_, new):
        end(new, "error", blame)
        new["cases"][lost_in]["hits"] = hits(0, 0, 0)

    found, text = verdict(edit, whole=True)
    assert (found, f"67% more  {effect}" in text, "the cause" in text) == (status, True, True), text


@pytest.mark.parametrize(("hooked", "statuses"), [(CASE, (2, "INCONCLUSIVE")), ("m-trace-d", (1, "FAILED"))])
def test_a_run_and_a_comparison_weigh_a_failure_against_a_gap_alike(verdict, hooked, statuses):
    def edit(_, new):
        end(new, "failed", None)
        hook = {"name": "a patch", "changes_hits": True, "problem": "it is gone"}
        new["cases"][hooked]["deployment"] = SERVED | {"hooks": [hook]}
        return new

    assert (verdict(edit)[0], typed(edit(None, run_record(CASE, "m-trace-d"))).verdict) == statuses
    assert verdict(edit, "--accept=hook:a-patch")[0] == 1


def test_what_a_run_never_reached_does_not_block(verdict):
    def edit(_, new):
        new["complete"], new["checks"] = False, new["checks"][:-1]

    assert verdict(edit)[0] == 2


@pytest.mark.parametrize(("found", "status"), [(None, 2), (hits(0, 0, 0), 1)])
def test_lost_hits_still_block_when_a_behaviour_probe_is_inconclusive(verdict, found, status):
    def edit(old, new):
        old["checks"][0]["check"] = new["checks"][0]["check"] = "test_behaviours_are_observed"
        end(new, "error", "kvconform")
        new["cases"][CASE]["hits"] = found or new["cases"][CASE]["hits"]

    assert verdict(edit)[0] == status


def test_nothing_waives_hits_that_were_not_measured(verdict, tmp_path):
    (tmp_path / "all.yaml").write_text(
        "{version: 1, accepted: [{change: '*', reason: Any., max_prefill_percent: 999, vllm: '>0'}]}"
    )
    waivers = ("--policy=all.yaml", "--accept", f"hits:{CASE}", "test_x", "test_y", f"test_x[{CASE}]")
    assert verdict(lambda _, new: never_ran(new, "kvconform"), *waivers)[0] == 2
    assert verdict(lambda _, new: never_ran(new, None, "skipped"), *waivers)[0] == 1
    assert verdict(lambda _, new: never_ran(new, "release"), *waivers, f"refusal:{CASE}")[0] == 1


@pytest.mark.parametrize(("blame", "outcome"), [("release", "error"), (None, "failed")])
def test_what_the_old_release_ran_and_the_new_one_does_not_blocks_with_the_reason(verdict, blame, outcome):
    status, headline = verdict(lambda _, new: never_ran(new, blame, outcome))
    assert (status, f"cannot run {CASE}, unlike the old one: the cause" in headline) == (1, True)


def test_what_neither_ran_and_a_death_without_a_cause_are_inconclusive(verdict):
    status, headline = verdict(lambda *both: [never_ran(side, "release") for side in both])
    assert (status, "the cause" in headline) == (2, True)
    assert verdict(lambda _, new: never_ran(new, None))[0] == 2


def test_a_release_may_refuse_the_flags_of_a_probe(verdict):
    def edit(old, new):
        old["checks"].append(check("test_probe", "m"))
        new["checks"].append(check("test_probe", "m", "error") | {"blame": "release", "message": "too small"})

    assert [verdict(edit)[0], verdict(edit, "--accept=test_probe")[0]] == [2, 0]
    assert verdict(lambda old, new: (never_ran(new, "release"), edit(old, new)))[0] == 1


@pytest.mark.parametrize(("changes_hits", "status"), [(True, 2), (False, 0)])
def test_a_hook_that_no_longer_applies_is_named(verdict, changes_hits, status):
    def edit(old, new):
        for record, problem in ((old, None), (new, "it is gone")):
            hook = {"name": "a patch", "changes_hits": changes_hits, "problem": problem}
            record["cases"][CASE]["deployment"] = SERVED | {"hooks": [hook]}

    found, headline = verdict(edit)
    assert (found, '"a patch"' in headline, verdict(edit, "--accept=hook:a-patch")[0]) == (status, True, 0)


def test_a_mismatch_with_rules_assumed_for_a_newer_release_does_not_block(verdict):
    status, headline = verdict(lambda _, new: end(new, "failed", "supposed rules"))
    assert status == 0
    assert "the hits in 1 case differ from the caching rules that kvconform knows" in headline
    assert verdict(lambda _, new: end(new, "failed", None))[0] == 1
    releases = [(TESTED_VLLM[-1],), ("0.30.0", "0.5.7"), ("0.99.0rc1",), ("0.30.0", "0.99")]
    assert [is_newer_than_known_rules(*pair) for pair in releases] == [False, False, True, True]


@pytest.mark.parametrize("outcome", ["failed", "xfailed"])
def test_only_a_healthy_cache_gets_a_bare_ok(verdict, outcome):
    bare = "OK: the new deployment of vLLM 0.35.0 prefills exactly as many tokens as the old one on 2 cases"
    assert verdict(lambda *_: None) == (0, f"{bare}.")
    failing = verdict(lambda *both: [end(side, outcome, None, checks=2) for side in both])
    assert failing == (0, f"{bare}, but 2 checks fail on both sides.")
