"""Estimates how long a gate takes on two cores. The times are fitted to docs/reference/benchmarks.md."""

from dataclasses import dataclass

from kvconform.records.metric_changes import MIN_SEEDS_TO_PASS

# Starting the engines, and the checks of all the other cases that `init` writes.
_OTHER_CHECKS_S = 120
_PROMPT_TOKEN_S, _PROMPT_TOKEN_IN_A_CONNECTOR_S = 0.25e-6, 0.6e-6
_SKIPPED_STEP_S = 3e-6
_STEP_S, _REQUEST_IN_A_STEP_S = 250e-6, 35e-6
# vLLM runs a few steps when a request starts and ends, and more with a KV connector.
_STEPS_PER_REQUEST, _STEPS_PER_REQUEST_WITH_A_CONNECTOR = 4, 10
# With sliding-window attention or Mamba, it also runs one whenever a request has filled a block.
_OUTPUT_TOKENS_PER_HYBRID_STEP = 64
# Requests come in bursts and slow each other's steps, so more of them run at once than on average.
_CROWDING = 3


@dataclass(frozen=True)
class ServingModel:
    """The facts about a deployment that decide how long it takes to simulate a log on it."""

    engines: int
    step_s: float
    """The shortest time that a scheduler step takes."""
    users: int | None
    max_model_len: int
    cache_tokens: int
    """The total capacity of all engines. Each counts its GPU cache, or its CPU tier if that is larger."""
    has_connector: bool = False
    is_hybrid: bool = False


def run_seconds(serving: ServingModel, requests: int, prompt: int, output: int, span_s: float) -> float:
    """Return the CPU time of one simulated run of `requests` requests with these totals of tokens."""
    if serving.users:
        running = max(serving.users / serving.engines, 1)
    else:
        running = max(_CROWDING * output * serving.step_s / max(serving.engines * span_s, serving.step_s), 1)
    steps = output / running
    run_steps = requests * (
        _STEPS_PER_REQUEST_WITH_A_CONNECTOR if serving.has_connector else _STEPS_PER_REQUEST
    )
    if serving.is_hybrid:
        run_steps += output // _OUTPUT_TOKENS_PER_HYBRID_STEP
    request_s = _REQUEST_IN_A_STEP_S * (2 if serving.is_hybrid else 1)
    prompt_token_s = _PROMPT_TOKEN_S + (_PROMPT_TOKEN_IN_A_CONNECTOR_S if serving.has_connector else 0)
    return (
        prompt * prompt_token_s
        + steps * _SKIPPED_STEP_S
        + min(run_steps, steps) * (_STEP_S + running * request_s)
    )


def gate_seconds(load_s: float) -> tuple[float, float]:
    """Return a gate's time if both releases behave alike under load, and its least time if they differ."""
    return _OTHER_CHECKS_S + load_s, _OTHER_CHECKS_S + MIN_SEEDS_TO_PASS * load_s


def load_budget_s(minutes: float) -> float:
    """Return how long the load may take in a gate of `minutes`. It gets at least a quarter of them."""
    return max(60 * minutes - _OTHER_CHECKS_S, 60 * minutes / 4)
