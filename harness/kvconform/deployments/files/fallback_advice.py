"""Advice on other ways to give `init` a deployment, which ends each error about an unreadable file."""

import re
from pathlib import Path

_INIT_FROM_LOG = "kvconform init --startup-log vllm.log --replicas N --routing round_robin"


def fallback_advice(path: Path, text: str) -> str:
    """Return the commands that read a deployment from its running state or its start-up log.

    They are chosen to suit the file that could not be read, whose path and text are given.
    """
    is_live_state = bool(re.search(r"""\bkind"?: *"?Pod\b|"Args":""", text))
    state_commands: list[str] = []
    log_commands: list[str] = []
    if re.search(r"\bapiVersion\b|servingEngineSpec|replicaCount", text):
        state_commands = ["kubectl get pods -o yaml > pods.yaml", "kvconform init --config pods.yaml"]
        log_commands = ["kubectl logs POD > vllm.log"]
    elif re.search(r'(?m)^(services:|FROM )|"Args":|\bdocker\s+run\b', text):
        state_commands = [
            "docker inspect $(docker ps -q) > containers.json",
            "kvconform init --config containers.json",
        ]
        log_commands = ["docker logs CONTAINER > vllm.log 2>&1"]
    elif path.suffix == ".service":
        log_commands = ["journalctl -u UNIT -o cat > vllm.log"]
    if state_commands and not is_live_state:
        lines = ["To read the deployment as it runs:", *_indent(state_commands)]
        lines.append("Or, from one vLLM server's start-up log:")
    else:
        lines = ["To read the deployment from one vLLM server's start-up log:"]
    return "\n".join([*lines, *_indent([*log_commands, _INIT_FROM_LOG])])


def _indent(commands: list[str]) -> list[str]:
    return [f"  {command}" for command in commands]
