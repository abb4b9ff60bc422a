"""The arrays of `plan.npz`, from which a simulated run reads its requests."""

import json
from typing import Any

import numpy as np

from kvconform.traces.trace import Trace


def plan_arrays(trace: Trace) -> dict[str, Any]:
    """Return the arrays that describe a trace with token paths, by name."""
    assert trace.tokens
    paths = trace.tokens.paths
    params = [] if trace.transfer_params is None else trace.transfer_params.tolist()
    return {
        "runs": np.concatenate([token_path.runs for token_path in paths]),
        "ends": np.concatenate([token_path.ends for token_path in paths]),
        "offsets": np.cumsum([0, *(len(token_path.runs) for token_path in paths)]),
        "arrivals": trace.arrivals,
        "prompts": trace.input_lengths,
        "outputs": trace.output_lengths,
        "replies": np.minimum(trace.tokens.replies, trace.output_lengths),
        "sessions": trace.sessions,
        "transfer_params": np.frombuffer(json.dumps(params).encode(), dtype=np.uint8),
    }
