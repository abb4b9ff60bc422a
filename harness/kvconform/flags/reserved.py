"""The `vllm serve` flags that kvconform controls on a weightless server, each with the reason why.

The user's values for these flags are not passed on. Each reason completes "--flag is overridden, because".
"""


def flags_with_reason(reason: str, names: str) -> dict[str, str]:
    """Return a mapping from each flag in the space-separated `names` to the same reason."""
    return {f"--{name}": reason for name in names.split()}


_ADDRESS = flags_with_reason(
    "kvconform chooses the server's address and how to connect to it",
    "host port uds root-path api-key grpc grpc-port enable-ssl-refresh ssl-keyfile ssl-certfile "
    "ssl-ca-certs ssl-cert-reqs ssl-ciphers",
)
_HTTP_ONLY = flags_with_reason(
    "it concerns only the HTTP server",
    "allowed-origins allowed-methods allowed-headers allowed-media-domains disable-access-log-for-endpoints",
)
_LOGS = flags_with_reason(
    "the checks need the server's token usage, metrics and log in a known form",
    "enable-prompt-tokens-details disable-log-stats log-config-file logging-config log-level",
)
ALWAYS_RESERVED = {
    **_ADDRESS,
    **flags_with_reason("the case's model profile supplies the model", "model served-model-name"),
    **flags_with_reason(
        "kvconform arranges the processes itself, with one worker in place of all of an engine's GPUs",
        "distributed-executor-backend api-server-count headless headless-client-handshake-address nnodes "
        "node-rank master-addr master-port device-ids numa-bind numa-bind-nodes numa-bind-cpus",
    ),
    **flags_with_reason(
        "all data-parallel ranks run on this machine, behind one load balancer",
        "data-parallel-size-local data-parallel-rank data-parallel-start-rank data-parallel-address "
        "data-parallel-rpc-port data-parallel-backend data-parallel-hybrid-lb data-parallel-external-lb "
        "data-parallel-multi-port-external-lb data-parallel-supervisor-port enable-elastic-ep",
    ),
    **flags_with_reason(
        "it would connect to another server",
        "model-share-config weight-transfer-config mm-tensor-refs-config ec-events-config tool-server "
        "otlp-traces-endpoint collect-detailed-traces enable-fault-tolerance fault-tolerance-config "
        "enable-scale-out",
    ),
    **flags_with_reason(
        "it sizes the KV cache by measuring a GPU, and a weightless server has none",
        "enable-extensible-kv-cache",
    ),
}
"""The flags that are never passed on, even from --vllm-arg."""
RESERVED_IN_CASES = {
    **flags_with_reason(
        "the case's model profile supplies the model's config and tokenizer",
        "tokenizer revision tokenizer-revision code-revision hf-config-path hf-token config-format "
        "tokenizer-mode skip-tokenizer-init trust-remote-code",
    ),
    **flags_with_reason(
        "kvconform supplies its own scheduler class, worker and LoRA adapters",
        "scheduler-cls worker-cls worker-extension-cls lora-modules",
    ),
    **_LOGS,
    **_HTTP_ONLY,
    **flags_with_reason(
        "a weightless server loads no weights and runs no GPU kernels",
        "enforce-eager load-format download-dir model-loader-extra-config compilation-config device "
        "optimization-level quantization enable-sleep-mode enable-eplb eplb-config enable-dbo moe-backend "
        "all2all-backend ignore-patterns",
    ),
    **flags_with_reason(
        "it names a file, code or an address outside the case",
        "chat-template middleware tool-parser-plugin reasoning-parser-plugin logits-processors "
        "io-processor-plugin allowed-local-media-path kv-events-config profiler-config",
    ),
}
"""The flags that are not passed on from a case or a config file, but that --vllm-arg can set directly."""
# kvconform reads the values of these flags itself, although it does not pass them on to the server.
_READ_BY_KVCONFORM = (
    *("--model", "--quantization", "--api-server-count", "--chat-template", "--kv-events-config"),
    *("--enable-extensible-kv-cache", "--enable-elastic-ep"),
)


def is_ignored(setting: str) -> bool:
    """Return whether a case's value for a flag is neither passed on to the server nor read by kvconform."""
    return (setting in ALWAYS_RESERVED or setting in RESERVED_IN_CASES) and setting not in _READ_BY_KVCONFORM


def cannot_affect_the_cache(setting: str) -> bool:
    names_only = ("--model", "--served-model-name", "--hf-token", "--download-dir", "--otlp-traces-endpoint")
    return setting in (*_ADDRESS, *_HTTP_ONLY, *_LOGS, *names_only)
