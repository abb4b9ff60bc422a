"""The commands that give `init` any deployment, whatever starts it. Each refusal of a file ends with them."""

import re
from pathlib import Path

_FROM_A_LOG = "kvconform init --startup-log vllm.log --replicas N --routing round_robin"


def way_in(path: Path, text: str) -> str:
    """Return the commands that fit a file, which could not be read."""
    is_live = bool(re.search(r"""\bkind"?: *"?Pod\b|"Args":""", text))
    if re.search(r"\bapiVersion\b|servingEngineSpec|replicaCount", text):
        state = ["kubectl get pods -o yaml > pods.yaml", "kvconform init --config pods.yaml"]
        log = "kubectl logs POD > vllm.log"
    elif re.search(r'(?m)^(services:|FROM )|"Args":|\bdocker\s+run\b', text):
        state = [
            "docker inspect $(docker ps -q) > containers.json",
            "kvconform init --config containers.json",
        ]
        log = "docker logs CONTAINER > vllm.log 2>&1"
    elif path.suffix == ".service":
        state, log = [], "journalctl -u UNIT -o cat > vllm.log"
    else:
        state, log = [], None
    steps = [] if is_live or not state else ["To read the deployment as it runs:", *_indented(state)]
    steps += [
        f"{'Or, from' if steps else 'To read the deployment from'} one vLLM server's start-up log:",
        *_indented([*filter(None, [log]), _FROM_A_LOG]),
    ]
    return "\n".join(steps)


def _indented(commands: list[str]) -> list[str]:
    return [f"  {command}" for command in commands]
