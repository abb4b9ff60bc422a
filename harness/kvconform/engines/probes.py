"""An engine's behaviours, from what it does and never from what its version number claims."""

from kvconform.cases.case import EngineSettings
from kvconform.cases.rows import exact_output
from kvconform.engines.client import Reply
from kvconform.engines.engine import Engine
from kvconform.engines.metrics import COUNTERS
from kvconform.engines.runs import new_salt, run_together
from kvconform.estimates.releases import freeing_rule_name
from kvconform.support.documents import Document

PROBE_SETTINGS = EngineSettings(num_blocks=100, max_model_len=1024)
"""A cache small enough to fill, with the block size left to the engine."""
_LARGEST_CACHE_TO_FILL = 2**15
_CLAMPED_TO = 4


def probe_body(tokens: int, variant: int = 0, output: int = 1) -> Document:
    """Token ids that any vocabulary has."""
    return {"prompt": [200 + variant] * tokens} | exact_output(output)


def observe_behaviours(engine: Engine) -> dict[str, str | int | None]:
    """None for what this server does not let us see."""
    geometry = engine.geometry
    may_fill = engine.may_reset and geometry.num_blocks * geometry.block_size <= _LARGEST_CACHE_TO_FILL
    aligned, salt = probe_body(2 * geometry.block_size), new_salt()
    cold, warm = engine.complete(aligned, salt), engine.complete(aligned, salt)
    return {
        "default_block_size": geometry.block_size if engine.ours else None,
        "freeing_rule": _freeing_rule(engine) if may_fill and warm.hit else None,
        "last_token_rule": _last_token_rule(warm, geometry.block_size) if warm.hit else None,
        "details_without_hit": "null"
        if cold.cached_tokens is None
        else f"cached_tokens: {cold.cached_tokens}",
        "over_long_request": _over_long_reply(engine) if engine.may_reset else None,
        "reset_reply": _reset_reply(engine) if engine.may_reset else None,
        "metric_names": _metric_names(engine),
        "counters_recount_waiting": _recounts_waiting(engine) if may_fill and warm.hit else None,
    }


def _last_token_rule(warm: Reply, block_size: int) -> str:
    recomputed = warm.prompt_tokens - warm.hit
    amount = {0: "nothing", 1: "its last token", block_size: "its last block"}.get(
        recomputed, f"{recomputed} tokens"
    )
    return f"a fully cached prompt recomputes {amount}"


def _freeing_rule(engine: Engine) -> str:
    """One-token requests leave only an unhashed block. From the front, they all reuse the same one."""
    body, salt = probe_body(engine.geometry.block_size + 1), new_salt()
    engine.complete(body, salt)
    for _ in range(engine.geometry.num_blocks):
        engine.complete(probe_body(1, variant=1), salt)
    return freeing_rule_name(to_front=engine.complete(body, salt).hit > 0)


def _over_long_reply(engine: Engine) -> str:
    body = probe_body(engine.geometry.max_model_len - _CLAMPED_TO) | {"max_tokens": 4 * _CLAMPED_TO}
    response = engine.client.call("/v1/completions", engine.request(body, new_salt()))
    if response.status_code != 200:
        return str(response.status_code)
    clamped = Reply.parse(response.json()).completion_tokens <= _CLAMPED_TO
    return "200, output clamped" if clamped else "200, output in full"


def _reset_reply(engine: Engine) -> str:
    response = engine.client.call("/reset_prefix_cache", {})
    if response.status_code != 200:
        return str(response.status_code)
    return f"200, {response.text.strip()[:80] or 'empty'}"


def _metric_names(engine: Engine) -> str:
    exposed = {sample.name for sample in engine.client.metrics().samples}
    read = {name for key in ("queries", "hits", "preemptions") for name in COUNTERS[key]} | {
        "vllm:cache_config_info"
    }
    return ", ".join(sorted(exposed & read)) or "none that kvconform reads"


def _recounts_waiting(engine: Engine) -> str | None:
    """Ask for twice the cache at once, so that requests wait for room."""
    geometry = engine.geometry
    capacity = (geometry.num_blocks - 1) * geometry.block_size
    length = min(geometry.max_model_len, capacity)
    prompt = length * 2 // 3
    count = 2 * capacity // prompt + 3
    bodies = [probe_body(prompt, index, length - prompt) for index in range(count)]
    run = run_together(engine, bodies, count)
    if run.had_other_traffic or "queries" not in run.counters:
        return None
    return "yes" if run.counters["queries"] > count * prompt else "no"
