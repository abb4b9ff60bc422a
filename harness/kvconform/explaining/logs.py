"""Explains a log with no engine: what its client alone keeps from matching."""

import numpy as np

from kvconform.estimates.ideal import shared_tokens
from kvconform.estimates.miss_causes import CLIENT_CAUSES, with_client_causes
from kvconform.explaining.changes import prompt_repair
from kvconform.records.explanation import ExplainedRequests, Explanation, Fix, Outcome
from kvconform.tokenization.sources import TraceSource
from kvconform.tokenization.volatile.search import find_client_causes
from kvconform.traces.replies import with_token_paths
from kvconform.traces.trace import Ints, Trace


def explain_log(name: str, source: TraceSource, trace: Trace, show_text: bool) -> Explanation:
    """Explain a log's misses in a cache that keeps every token of every earlier prompt and reply."""
    client = find_client_causes(source, trace, range(len(trace)), show_text)
    with_paths = with_token_paths(trace, reuses_replies=False)
    assert with_paths.tokens
    hits, matches = with_paths.tokens.longest_matches(trace.input_lengths, with_paths.known_lengths)
    missed = with_client_causes({"new": trace.input_lengths - hits}, client.changed, client.isolated)
    requests = ExplainedRequests(
        places=np.arange(len(trace)),
        prompts=trace.input_lengths,
        hits=hits,
        missed={cause: missed[cause] for cause in CLIENT_CAUSES},
        matches=matches,
        seconds=trace.arrivals - trace.arrivals[0] if np.ptp(trace.arrivals) else None,
    )
    fixes = []
    if client.parts and client.repaired:
        repaired_hits = shared_tokens(client.repaired, with_replies=True)
        fixes.append(Fix((prompt_repair(client.parts),), _outcome(client.repaired, repaired_hits)))
    return Explanation(name, requests, _outcome(trace, hits), client.parts, fixes)


def _outcome(trace: Trace, hits: Ints) -> Outcome:
    prompt_tokens, hit_tokens = int(trace.input_lengths.sum()), int(hits.sum())
    return Outcome(prompt_tokens, hit_tokens, prompt_tokens - hit_tokens)
