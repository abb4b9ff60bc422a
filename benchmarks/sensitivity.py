"""The smallest loss that `gate` detects on a noisy load: agents whose cache shrinks in small steps."""

import subprocess
import tempfile
from pathlib import Path

from measure import KVCONFORM
from tabulate import tabulate

from kvconform.records.compare import compare
from kvconform.records.cost import metric_change_text
from kvconform.records.policy import Policy
from kvconform.records.storage import load_record

RELEASE = "0.36.0"
# The cache is just too small for these agents, which is where single seeds differ most.
CACHE_MIB, SMALLER_MIB = 3200, (3194, 3184, 3168)
CASE = """\
model: qwen30
kind: trace
tp: 2
source: {generator: agent, sessions: 32, turns: 6, prefix_tokens: 512, turn_tokens: 1500, reply_tokens: 30}
engine: {max_model_len: 16384}
load: {users: 16, think_s: 1, replies: reused}
"""


def gate_row(scratch: Path, mib: int) -> tuple[str, ...]:
    sizes = [
        f"--{side}-arg=--kv-cache-memory-bytes={size}M" for side, size in (("old", CACHE_MIB), ("new", mib))
    ]
    command = [*KVCONFORM, "gate", RELEASE, RELEASE, "--cases=agents.yaml", *sizes, "--remedy-budget=0"]
    subprocess.run(command, cwd=scratch, capture_output=True)
    old, new = (load_record(scratch / f"kvconform-results/{side}.json") for side in ("old", "new"))
    comparison = compare(old, new, [], Policy())
    (cost,) = comparison.costs.values()
    seeds = f"{min(cost.prefill.by_seed):+.0f}% to {max(cost.prefill.by_seed):+.0f}%"
    return f"{1 - mib / CACHE_MIB:.1%}", seeds, metric_change_text(cost.prefill), comparison.verdict


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "agents.yaml").write_text(CASE)
        rows = [gate_row(Path(folder), mib) for mib in SMALLER_MIB]
    print(tabulate(rows, ["Cache taken away", "Single seeds", "Prefill", "Verdict"], "github"))
