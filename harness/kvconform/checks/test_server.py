"""What a server must do for any case of a model."""

import pytest

from kvconform.checks import helpers
from kvconform.checks.helpers import require, require_equal
from kvconform.engines.engine import Engine
from kvconform.engines.probes import probe_body
from kvconform.engines.runs import Run, run_in_turn
from kvconform.support.documents import Document

pytestmark = pytest.mark.live


def _primed(engine: Engine) -> tuple[Document, Run]:
    """A prompt, and a run in which it missed and then hit: a later miss proves nothing without that."""
    if not engine.geometry.prefix_caching:
        helpers.cannot(engine, "prefix caching is off", "Start vLLM with --enable-prefix-caching.")
    body = probe_body(2 * engine.geometry.block_size + 1)
    run = run_in_turn(engine, [body, body])
    hits = helpers.reported_hits(engine, run)
    require_equal(engine.name, "the hits of one prompt sent twice", hits, [0, 2 * engine.geometry.block_size])
    return body, run


def test_usage_reports_a_repeat(probe_engine: Engine) -> None:
    """A cold prompt reports no cached tokens, and the same prompt again reports its complete blocks."""
    _primed(probe_engine)


def test_salts_isolate(probe_engine: Engine) -> None:
    """A prompt that is cached under one cache_salt is cold under another."""
    body, _ = _primed(probe_engine)
    require_equal(
        probe_engine.name, "the hit under another salt", run_in_turn(probe_engine, [body]).hits[0], 0
    )


def test_reset_empties_the_cache(probe_engine: Engine) -> None:
    """After POST /reset_prefix_cache, a prompt that was cached is cold. The reply is not taken on trust."""
    engine = probe_engine
    if not engine.may_reset:
        helpers.cannot(engine, "a reset would empty the cache for everyone", "Give --allow-reset if it may.")
    body, run = _primed(engine)
    if engine.client.call("/reset_prefix_cache", {}).status_code == 404:
        helpers.cannot(engine, "/reset_prefix_cache is not there", "Start vLLM with VLLM_SERVER_DEV_MODE=1.")
    require_equal(engine.name, "the hit after a reset", engine.complete(body, run.salt).hit, 0)


def test_behaviours_are_observed(probe_engine: Engine, behaviours: Document) -> None:
    """Every behaviour that `kvconform compare` tracks can be seen on a server of ours."""
    unseen = [name for name, value in behaviours.items() if value is None and probe_engine.ours]
    require(probe_engine.name, (f"{name} could not be observed" for name in unseen))
