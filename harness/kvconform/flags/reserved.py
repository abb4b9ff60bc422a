"""The serve flags that a weightless server does not take from a team, each with its reason."""


def because(reason: str, names: str) -> dict[str, str]:
    return {f"--{name}": reason for name in names.split()}


_ADDRESS = because(
    "kvconform chooses the address",
    "host port uds root-path api-key grpc grpc-port enable-ssl-refresh ssl-keyfile ssl-certfile "
    "ssl-ca-certs ssl-cert-reqs ssl-ciphers",
)
_HTTP_ONLY = because(
    "it concerns only the HTTP server",
    "allowed-origins allowed-methods allowed-headers allowed-media-domains disable-access-log-for-endpoints",
)
_LOGS = because(
    "the checks read the usage, the metrics and the log",
    "enable-prompt-tokens-details disable-log-stats log-config-file logging-config log-level",
)
ALWAYS_OURS = {
    **_ADDRESS,
    **because("the profile is the model", "model served-model-name"),
    **because(
        "one process stands for every GPU",
        "distributed-executor-backend api-server-count headless headless-client-handshake-address nnodes "
        "node-rank master-addr master-port device-ids numa-bind numa-bind-nodes numa-bind-cpus",
    ),
    **because(
        "all ranks run on this machine, behind one balancer",
        "data-parallel-size-local data-parallel-rank data-parallel-start-rank data-parallel-address "
        "data-parallel-rpc-port data-parallel-backend data-parallel-hybrid-lb data-parallel-external-lb "
        "data-parallel-multi-port-external-lb data-parallel-supervisor-port enable-elastic-ep",
    ),
    **because(
        "it would reach another server",
        "model-share-config weight-transfer-config mm-tensor-refs-config ec-events-config tool-server "
        "otlp-traces-endpoint collect-detailed-traces enable-fault-tolerance fault-tolerance-config "
        "enable-scale-out",
    ),
    **because("it sizes the cache by measuring a GPU", "enable-extensible-kv-cache"),
}
OURS_IN_A_CASE = {
    **because(
        "the profile is the model",
        "tokenizer revision tokenizer-revision code-revision hf-config-path hf-token config-format "
        "tokenizer-mode skip-tokenizer-init trust-remote-code",
    ),
    **because("kvconform brings its own", "scheduler-cls worker-cls worker-extension-cls lora-modules"),
    **_LOGS,
    **_HTTP_ONLY,
    **because(
        "there are no weights or kernels",
        "enforce-eager load-format download-dir model-loader-extra-config compilation-config device "
        "optimization-level quantization enable-sleep-mode enable-eplb eplb-config enable-dbo moe-backend "
        "all2all-backend ignore-patterns",
    ),
    **because(
        "it names a file, code or an address outside the case",
        "chat-template middleware tool-parser-plugin reasoning-parser-plugin logits-processors "
        "io-processor-plugin allowed-local-media-path kv-events-config profiler-config",
    ),
}
# kvconform itself goes by these, though the server does not get them.
_READ_BY_US = (
    *("--model", "--quantization", "--api-server-count", "--chat-template", "--kv-events-config"),
    *("--enable-extensible-kv-cache", "--enable-elastic-ep"),
)


def is_ignored(setting: str) -> bool:
    return (setting in ALWAYS_OURS or setting in OURS_IN_A_CASE) and setting not in _READ_BY_US


def cannot_affect_the_cache(setting: str) -> bool:
    names_only = ("--model", "--served-model-name", "--hf-token", "--download-dir", "--otlp-traces-endpoint")
    return setting in (*_ADDRESS, *_HTTP_ONLY, *_LOGS, *names_only)
