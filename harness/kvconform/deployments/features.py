"""Construction of a `Deployment` from a case's keys and serve flags."""

from collections.abc import Sequence
from dataclasses import replace

from kvconform.connectors.base import CONNECTOR_KINDS, ConnectorConfig
from kvconform.connectors.in_engine import OFFLOAD_FLAG, TRANSFER_FLAG, Nixl
from kvconform.deployments.connectors import CONNECTOR_FLAGS, ParsedConnector, parse_connector
from kvconform.deployments.deployment import (
    ADAPTERS_FLAG,
    CACHING_FLAG,
    MEMORY_FLAG,
    SIZE_FLAGS,
    TP_FLAG,
    Deployment,
)
from kvconform.deployments.lmcache_server import NO_SERVER, LmcacheServerSettings, parse_server_args
from kvconform.deployments.utilization import connector_names, connector_names_in_json
from kvconform.errors import InputError
from kvconform.flags.parsing import (
    EVENTS_FLAG,
    Flag,
    enables_kv_events,
    find_abbreviations,
    flag_json,
    flag_text,
    last_flag,
    merge_flags,
    parse_size_flag,
    quote_if_numeric,
)
from kvconform.flags.variables import as_variables
from kvconform.models.profiles import Profile
from kvconform.support import limits
from kvconform.support.documents import Document

RANKS_FLAG = "--data-parallel-size"


def build_deployment(
    profile: Profile,
    sizes: dict[str, int],
    prefix_caching: bool | None,
    flags: tuple[Flag, ...],
) -> Deployment:
    """Build a deployment from a model profile, a case's `engine` keys and its serve flags.

    The keys override the flags, so that a matrix can vary one setting of a real config.
    """
    sizes = dict(sizes)
    notes = []
    for key, name in SIZE_FLAGS.items():
        if (flag := last_flag(flags, name)) and (size := parse_size_flag(flag)):
            sizes.setdefault(key, size)
            if sizes[key] != size:
                notes.append(f"{name} is overridden by engine.{key}.")
    caching = last_flag(flags, CACHING_FLAG)
    if prefix_caching is None:
        prefix_caching = caching is None or caching.is_on
    elif caching and caching.is_on != prefix_caching:
        notes.append(f"{CACHING_FLAG} is overridden by engine.prefix_caching.")
    absorbed = list(SIZE_FLAGS.values())
    # An explicit --enable-prefix-caching is kept, because it differs from relying on the release's default.
    if not (prefix_caching and caching and caching.is_on):
        absorbed.append(CACHING_FLAG)
    return Deployment(
        profile,
        sizes.get("block_size"),
        sizes.get("num_blocks"),
        sizes.get("max_model_len"),
        prefix_caching,
        tuple(flag for flag in flags if flag.setting not in absorbed),
        notes=tuple(notes),
        abbreviations=find_abbreviations(flags),
    )


def apply_case_features(
    deployment: Deployment, case: Document, server: LmcacheServerSettings = NO_SERVER
) -> Deployment:
    """Return the deployment with a case's KV connector, data parallelism, KV events, adapters and images.

    `case` is the parsed case file. Its keys override the matching serve flags, which are removed from
    `flags`.
    """
    flags = deployment.flags
    never_shared = case.get("never_shared", ())
    deployment = _with_connector(
        replace(deployment, dp=case.get("dp") or _data_parallel_size(flags)), case, server
    )
    if "images" in never_shared and not deployment.profile.image_processor:
        raise InputError(
            f"never_shared: the profile {deployment.profile.name} has no image_processor, so the case "
            "cannot send images. Use a model that takes images, or remove `images` from never_shared."
        )
    absorbed = (RANKS_FLAG, *CONNECTOR_FLAGS, EVENTS_FLAG)
    kept = [flag for flag in flags if flag.setting not in absorbed]
    return replace(
        deployment,
        flags=merge_flags(kept, [Flag(ADAPTERS_FLAG)] if "adapters" in never_shared else []),
        publishes_events=case.get("kv_events", enables_kv_events(flags)),
        takes_images="images" in never_shared,
    )


def vary_deployment(deployment: Deployment, flags: Sequence[Flag]) -> Deployment:
    """Return the deployment with further flags, which override both its flags and its case's keys."""
    return deployment.for_each_pool(lambda pool: _vary_pool(pool, flags))


def _vary_pool(deployment: Deployment, flags: Sequence[Flag]) -> Deployment:
    parsed = build_deployment(deployment.profile, {}, None, tuple(flags))
    dp = _data_parallel_size(parsed.flags)
    connector = _resize_connector(deployment, parsed.flags)
    sizes: Document = {
        key: getattr(parsed, key) for key, name in SIZE_FLAGS.items() if last_flag(flags, name)
    }
    if last_flag(flags, MEMORY_FLAG):
        # A stated number of blocks would override the memory size, and then nothing would vary.
        sizes.setdefault("num_blocks", None)
    others = [flag for flag in parsed.flags if flag.setting not in (RANKS_FLAG, OFFLOAD_FLAG)]
    return replace(
        deployment,
        flags=merge_flags(deployment.flags, others),
        prefix_caching=parsed.prefix_caching if last_flag(flags, CACHING_FLAG) else deployment.prefix_caching,
        dp=dp if last_flag(flags, RANKS_FLAG) else deployment.dp,
        external_ranks=0 if last_flag(flags, RANKS_FLAG) else deployment.external_ranks,
        connector=connector if last_flag(flags, OFFLOAD_FLAG) else deployment.connector,
        tp=1 if last_flag(flags, TP_FLAG) else deployment.tp,
        **sizes,
    )


def _resize_connector(deployment: Deployment, flags: tuple[Flag, ...]) -> ConnectorConfig | None:
    """Return the deployment's KV connector, of whatever kind, with the capacity that these flags give.

    A deployment without one gets the flags' connector. A --kv-offloading-size of 0 gives None.
    """
    sized = (
        None if flag_text(flags, OFFLOAD_FLAG, "") == "0" else parse_connector(flags, deployment.env).config
    )
    return deployment.connector.resized(sized.gib) if deployment.connector and sized else sized


def _with_connector(deployment: Deployment, case: Document, server: LmcacheServerSettings) -> Deployment:
    """Return the deployment with the KV connector that its flags and its case's keys configure.

    A connector that kvconform cannot run is named as not covered, and the rest of the deployment still runs.
    """
    gpus = (deployment.tp if deployment.tp > 1 else deployment.gpus) * deployment.stages
    parsed = _apply_connector_key(parse_connector(deployment.flags, deployment.env, server, gpus), case)
    connector = parsed.config
    is_disaggregated = "prefill_replicas" in case.get("load", ())
    configured_names = (
        connector_names_in_json(flag_json(deployment.flags, TRANSFER_FLAG)) if parsed.uncovered else ()
    )
    updated = replace(
        deployment,
        connector=_connector_for_disaggregation(connector) if is_disaggregated else connector,
        env=as_variables(dict(deployment.env + parsed.variables)),
        uncovered=parsed.uncovered,
        left_out_connectors=tuple(
            name for name in configured_names if name not in connector_names(connector)
        ),
        notes=(*deployment.notes, *parsed.notes),
    )
    if connector and connector.kind is Nixl and not is_disaggregated:
        return without_connector(updated, " (which takes load.prefill_replicas)")
    return updated


def _apply_connector_key(parsed: ParsedConnector, case: Document) -> ParsedConnector:
    """Apply a case's connector key, such as `offload` or `lmcache`, to the KV connector from its flags.

    A key of the same kind resizes that connector. A key of another kind replaces it.
    """
    keys = [key for key in CONNECTOR_KINDS if key in case]
    if len(keys) > 1:
        raise InputError(f"{' and '.join(keys)}: vLLM takes one KV connector, so keep one of the two")
    if not keys:
        return parsed
    kind = CONNECTOR_KINDS[keys[0]]
    settings = dict(case[keys[0]])
    if "args" in settings:
        settings["args"] = parse_server_args(settings["args"])
    if parsed.config and parsed.config.kind is kind:
        return replace(parsed, config=replace(parsed.config.resized(), **settings), notes=())
    return ParsedConnector(ConnectorConfig(kind, **settings))


def has_nixl(connector: ConnectorConfig) -> bool:
    """Return whether a KV connector is NixlConnector, or a MultiConnector that includes it."""
    return connector.kind is Nixl or Nixl.connector in (connector.transfer_config or "")


def _connector_for_disaggregation(connector: ConnectorConfig | None) -> ConnectorConfig:
    """Return the KV connector for prefill/decode (P/D) disaggregation, which must include NixlConnector."""
    if connector and not has_nixl(connector):
        raise InputError(
            "load.prefill_replicas: prefill/decode disaggregation needs NixlConnector, but the case has "
            f"another KV connector. Give {TRANSFER_FLAG} a MultiConnector that has both."
        )
    return connector or ConnectorConfig(Nixl)


def without_connector(deployment: Deployment, why: str = "") -> Deployment:
    """Return the deployment with its KV connector removed and named as not covered.

    `why` is appended to the connector's name in the list of what is not covered.
    """
    assert deployment.connector
    return replace(
        deployment,
        connector=None,
        uncovered=(deployment.connector.name + why, *deployment.uncovered),
        left_out_connectors=(*deployment.left_out_connectors, *connector_names(deployment.connector)),
    )


def _data_parallel_size(flags: tuple[Flag, ...]) -> int:
    """Return the number of data-parallel ranks that the flags ask for, within kvconform's limit."""
    text = flag_text(flags, RANKS_FLAG, "1")
    if text not in map(str, range(1, limits.RANKS + 1)):
        raise InputError(
            f"{RANKS_FLAG}: a case has 1 to {limits.RANKS} ranks, not {quote_if_numeric(text)}. "
            "Change the flag, or override it with the case's `dp` key."
        )
    return int(text)
