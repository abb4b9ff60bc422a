"""LMCache behind vLLM."""

import json
from pathlib import Path

import numpy as np
import pytest

from kvconform.cases.case import Case
from kvconform.cases.rows import exact_output
from kvconform.checks import helpers
from kvconform.checks.helpers import applies_to, require, require_equal, unequal
from kvconform.datasets.formats import DATASET_FORMATS
from kvconform.datasets.writing import sample_of, write_dataset
from kvconform.engines.engine import Engine
from kvconform.engines.probes import probe_body
from kvconform.engines.runs import Run, new_salt, run_in_turn
from kvconform.errors import Unsupported
from kvconform.estimates.releases import lmcache_rules
from kvconform.estimates.tiers import Estimate
from kvconform.models.tokenizer import Tokenizer
from kvconform.prompts.structure import PrefixIndex
from kvconform.support.documents import Document
from kvconform.traces.trace import Trace

pytestmark = [pytest.mark.live, applies_to(lambda case: case.lmcache)]


def _chunk(engine: Engine) -> int:
    assert engine.geometry.chunk_size
    return engine.geometry.chunk_size


def _split(engine: Engine, run: Run) -> tuple[list[int], list[int]]:
    """Each request's local and external hit."""
    if any(reply.external_hit is None for reply in run.replies):
        helpers.cannot(
            engine,
            "replies have no cached_token_stats",
            "It takes the LMCacheMPConnector of a release that reports them.",
        )
    return [reply.local_hit or 0 for reply in run.replies], [reply.external_hit or 0 for reply in run.replies]


def _require_hits(
    case: Case, trace: Trace, observed: list[int], expected: list[int] | None, reused: str
) -> None:
    assert expected is not None
    require(case.id, helpers.hit_differences(trace.input_lengths.tolist(), observed, expected, reused))


def test_external_hits_equal_the_estimate(
    case: Case, trace: Trace, engine: Engine, run: Run, expected: Estimate
) -> None:
    """Each request's lookup in LMCache finds the estimated chunks."""
    _require_hits(case, trace, _split(engine, run)[1], expected.external, "LMCache found")


def test_local_hits_equal_the_estimate(
    case: Case, trace: Trace, engine: Engine, run: Run, expected: Estimate
) -> None:
    """vLLM's own cache finds the estimated blocks, or nothing where it is off."""
    _require_hits(case, trace, _split(engine, run)[0], expected.local, "vLLM's own cache found")


def test_cached_tokens_equal_the_estimate(
    case: Case, trace: Trace, engine: Engine, run: Run, expected: Estimate
) -> None:
    """cached_tokens is the larger of the two hits, and at most all but the last token."""
    _require_hits(
        case, trace, helpers.reported_hits(engine, run), expected.per_request, f"{engine.name} reused"
    )


def test_vllm_counters_agree_with_both_tiers(case: Case, engine: Engine, run: Run) -> None:
    """vLLM counts its own hits as local, and as external only what LMCache added to them."""
    helpers.require_quiet(engine, run)
    local, prompt = sum(_split(engine, run)[0]), sum(reply.prompt_tokens for reply in run.replies)
    expected = {
        "hits": local,
        "external_queries": prompt - local,
        "external_hits": sum(helpers.reported_hits(engine, run)) - local,
    }
    require(case.id, helpers.counter_problems(engine, run, expected))


def test_lmcache_counters_agree_with_its_hits(case: Case, engine: Engine, run: Run) -> None:
    """LMCache counts the whole chunks that it was asked for, and those that it found."""
    assert engine.lmcache
    if not engine.lmcache.client:
        helpers.cannot(
            engine, "LMCache's counters are out of reach", "Give its HTTP address with --lmcache-url."
        )
    helpers.require_quiet(engine, run)
    (local, external), chunk = _split(engine, run), _chunk(engine)
    skips = lmcache_rules(engine.lmcache.version).lookup_skips_local
    skipped = sum(hit // chunk * chunk for hit in local) if skips else 0
    whole = sum(reply.prompt_tokens // chunk * chunk for reply in run.replies)
    expected = {"lmcache_queries": whole - skipped, "lmcache_hits": sum(external) - skipped}
    require(case.id, helpers.counter_problems(engine, run, expected))


def test_loaded_kv_is_the_stored_kv(case: Case, engine: Engine, run: Run) -> None:
    """Every reused position holds the values that the worker derives from the tokens up to it."""
    if not (run.log and run.log.kv_checks):
        helpers.cannot(
            engine,
            "no log has the weightless worker's KV checks",
            "Gate the same pair with --vllm and --lmcache.",
        )
    checked = {run.index_of(name): counts for name, counts in run.log.kv_checks.items()}
    started = {run.index_of(name): starts[0] for name, starts in helpers.log_of(engine, run).starts.items()}
    hits = [started[index].computed_tokens for index in range(len(run.replies))]
    require(
        case.id,
        (
            unequal(f"request {index}: tokens checked, and wrong", checked.get(index), (hit, 0))
            for index, hit in enumerate(hits)
        ),
    )
    if hits == _split(engine, run)[0]:
        raise Unsupported(
            f"{case.id} loaded nothing from LMCache. Give it repeats that vLLM's own cache cannot serve."
        )


def test_lookup_log_has_the_cases_sharing(case: Case, trace: Trace, engine: Engine, looked_up: Trace) -> None:
    """Read back as a trace, LMCache's lookup log has the lengths and shared chunks of the case."""
    chunk, logged, stated = _chunk(engine), PrefixIndex(), PrefixIndex()
    indices = np.flatnonzero(trace.input_lengths >= chunk).tolist()  # shorter prompts are not logged
    require_equal(case.id, "lookups in the log", len(looked_up), len(indices))

    def described(source: Trace, position: int, seen: PrefixIndex, index: int) -> str:
        shared = seen.add(index, source.block_keys(position, chunk))
        return f"{source.input_lengths[position]} tokens, sharing {shared.describe('chunks')}"

    for position, index in enumerate(indices):
        found, wanted = described(looked_up, position, logged, index), described(trace, index, stated, index)
        require_equal(case.id, f"request {index} in the log", found, wanted)


@applies_to(lambda case: not case.engine.prefix_caching)
def test_dataset_from_the_lookup_log_hits_the_same(
    case: Case, trace: Trace, engine: Engine, run: Run, looked_up: Trace, tokenizer: Tokenizer, tmp_path: Path
) -> None:
    """A dataset generated from the lookup log, and replayed, gets the hits of the run that wrote the log."""
    dataset, logged = tmp_path / "dataset.jsonl", np.flatnonzero(trace.input_lengths >= _chunk(engine))
    require_equal(case.id, "lookups in the log", len(looked_up), len(logged))
    write_dataset(dataset, looked_up, tokenizer, DATASET_FORMATS["vllm"], sample_of(looked_up))
    prompts = [json.loads(line)["prompt"] for line in dataset.read_text().splitlines()]
    outputs = trace.output_lengths[logged].tolist()
    bodies = [
        {"prompt": prompt, "add_special_tokens": False} | exact_output(output)
        for prompt, output in zip(prompts, outputs, strict=True)
    ]
    first = np.array(helpers.reported_hits(engine, run))[logged].tolist()
    _require_hits(case, looked_up, run_in_turn(engine, bodies).hits, first, "the replay reused")


def test_salts_isolate_in_lmcache(case: Case, engine: Engine) -> None:
    """A chunk that is stored under one cache_salt is not found under another."""
    body = probe_body(_chunk(engine) + 1)
    own, other = run_in_turn(engine, [body, body]), run_in_turn(engine, [body], new_salt())
    require_equal(
        case.id,
        "LMCache's hits for one salt twice and then another",
        _split(engine, own)[1] + _split(engine, other)[1],
        [0, _chunk(engine), 0],
    )


@applies_to(lambda case: case.spec.get("lmcache") == {})
def test_hits_survive_a_vllm_restart(
    case: Case, trace: Trace, bodies: list[Document], engine: Engine
) -> None:
    """With ample room, a new vLLM under another PYTHONHASHSEED finds every chunk that the old one stored."""
    if not engine.restart_vllm:
        helpers.cannot(
            engine, "the server is not ours to restart", "Gate the same pair with --vllm and --lmcache."
        )
    chunk, salt = _chunk(engine), run_in_turn(engine, bodies).salt
    engine.restart_vllm()
    everything = (trace.input_lengths // chunk * chunk).tolist()
    _require_hits(
        case,
        trace,
        _split(engine, run_in_turn(engine, bodies, salt))[1],
        everything,
        "after the restart LMCache found",
    )
