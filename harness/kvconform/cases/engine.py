"""Reading a case's `engine` key, and the deployment file that it names."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from msgspec import convert, to_builtins

from kvconform.connectors.lmcache import LmcacheServer
from kvconform.deployments.deployment import SIZE_FLAGS, Deployment, GuessedCache, MeasuredCache
from kvconform.deployments.features import apply_case_features, build_deployment
from kvconform.deployments.files.fleet import REPLICAS_SETTING, DescribedDeployment
from kvconform.deployments.files.reading import DeploymentFile, read_deployment
from kvconform.deployments.overrides import CACHE_SIZE_FLAGS, hash_settings, overridden_settings
from kvconform.errors import InputError
from kvconform.flags.parsing import (
    MODEL_FLAG,
    Flag,
    flag_text,
    merge_flags,
    parse_flags,
    resolve_draft_model,
    resolve_local_folder,
)
from kvconform.flags.variables import as_variables
from kvconform.load import Load
from kvconform.models.hardware import hardware_in_case
from kvconform.models.profiles import Profile, load_profile
from kvconform.support.documents import Document
from kvconform.support.files import user_path

GUESS_ENDS = ("low", "high")
"""The two ends of the range that `engine.cache: guess` gives for the cache size."""
_NO_DEPLOYMENT_FILE = DescribedDeployment("", ())


@dataclass(frozen=True)
class EngineKey:
    """A case's parsed `engine` key: the deployment to serve, and the files that it was read from."""

    deployment: Deployment
    described: DescribedDeployment
    """The deployment as the file in `engine.config` describes it, before the case's overrides."""
    files: tuple[Path, ...]


def read_engine_key(document: Document, folder: Path, replacement_file: Path | None = None) -> EngineKey:
    """Load a case's model profile and parse its `engine` key. `replacement_file` replaces `engine.config`."""
    return parse_engine_key(load_profile(document["model"], folder), document, folder, replacement_file)


def parse_engine_key(
    profile: Profile, document: Document, folder: Path, replacement_file: Path | None = None
) -> EngineKey:
    """Parse a case's `engine` key for a model profile. Relative paths start at `folder`."""
    engine = document["engine"]
    files = []

    def record_file(name: str) -> Path:
        files.append(folder / user_path(name))
        return files[-1]

    try:
        arguments = parse_flags(engine.get("args", ()), record_file)
        overridden = overridden_settings(document, arguments)
        set_by_case = {MODEL_FLAG, *(flag.setting for flag in arguments), *({REPLICAS_SETTING} & overridden)}
        described = _read_config(engine, folder, set_by_case, replacement_file)
    except InputError as error:
        raise InputError(f"engine: {error}") from None
    if "load" in document and described.prefill_replicas:
        document = document | {"load": {"prefill_replicas": described.prefill_replicas} | document["load"]}
    deployment = _pool_deployment(profile, document, folder, described, arguments)
    decode = None
    if "decode_pool" in document:
        decode = _stated_decode_pool(profile, document, folder, record_file)
    elif described.decode and "load" in document:
        decode = _pool_deployment(profile, document, folder, described.decode, arguments)
    uncovered = (
        *deployment.uncovered,
        *described.uncovered,
        *_simplified_parts(described, deployment, document),
    )
    deployment = replace(
        deployment,
        decode=decode and replace(decode, env=deployment.env),
        uncovered=uncovered,
        setting_hashes=tuple(hash_settings(described).items()),
        overridden=frozenset(overridden),
    )
    return EngineKey(deployment, described, (*described.files, *files))


def _stated_decode_pool(
    profile: Profile, document: Document, folder: Path, find_file: Callable[[str], Path]
) -> Deployment:
    """Return the pool in a case's `decode_pool` key, which takes none of the prefill pool's settings."""
    if "config" in document["engine"]:
        raise InputError(
            "decode_pool: the deployment file in engine.config has the pools. Remove one of the two."
        )
    if not document.get("load", {}).get("prefill_replicas"):
        raise InputError("decode_pool: applies to prefill/decode disaggregation. Give load.prefill_replicas.")
    keys = {"engine": {}, "load": document["load"]} | document["decode_pool"]
    try:
        arguments = parse_flags(keys["engine"].get("args", ()), find_file)
        return _pool_deployment(profile, keys, folder, _NO_DEPLOYMENT_FILE, arguments)
    except InputError as error:
        raise InputError(f"decode_pool: {error}") from None


def _pool_deployment(
    profile: Profile,
    document: Document,
    folder: Path,
    described: DescribedDeployment,
    arguments: tuple[Flag, ...],
) -> Deployment:
    """Return one pool of the deployment file with the case's keys applied. `arguments` are `engine.args`."""
    engine = document["engine"]
    sizes = {key: engine[key] for key in SIZE_FLAGS if key in engine}
    cache_key = engine.get("cache")
    cache = GuessedCache(cache_key) if cache_key in GUESS_ENDS else convert(cache_key, MeasuredCache | None)
    try:
        file_flags = [
            flag
            for flag in _drop_replaced_cache_size(described.flags, cache)
            if not (flag.name == MODEL_FLAG and flag.values[0] in profile.served_names)
        ]
        flags = resolve_draft_model(
            merge_flags(file_flags, arguments), lambda name: resolve_local_folder(folder, name)
        )
        deployment = build_deployment(profile, sizes, engine.get("prefix_caching"), flags)
    except InputError as error:
        raise InputError(f"engine: {error}") from None
    max_length = max(build_deployment(profile, {}, None, flags).longest_request, profile.max_model_len)
    if engine.get("max_model_len", 0) > max_length:
        raise InputError(
            f"engine.max_model_len: over {profile.name}'s {max_length} tokens. Set it to that length or less."
        )
    deployment = replace(
        deployment,
        tp=document.get("tp", 1),
        hardware=hardware_in_case(engine.get("hardware", described.hardware)),
        env=as_variables(dict(described.env) | engine.get("env", {})),
        cache=cache,
        external_ranks=document.get("external_dp", 0 if "dp" in document else described.external_ranks),
    )
    if isinstance(cache, GuessedCache) and described.unknown_gpu and "hardware" not in engine:
        raise InputError(f"engine: {describe_unknown_gpu(described)} Give it as engine.hardware.")
    deployment = apply_case_features(deployment, document, described.lmcache)
    if document.get("external_dp", deployment.dp) < deployment.dp:
        raise InputError(
            f"external_dp: it counts the ranks of all replicas, and one replica already has {deployment.dp}. "
            "Raise it, or remove the key."
        )
    return deployment


def describe_unknown_gpu(described: DescribedDeployment) -> str:
    return f"the file names its GPU as {described.unknown_gpu}, which is not one GPU that kvconform knows."


def _simplified_parts(
    described: DescribedDeployment, deployment: Deployment, document: Document
) -> Iterator[str]:
    """Yield the parts of a deployment that a simulated case runs only in a simplified form."""
    if (load := document.get("load")) is None:
        return
    if described.unknown_gpu and not deployment.hardware:
        yield f"the speed of the GPU {described.unknown_gpu}"
    if max(replicas := load.get("replicas", described.replicas), described.prefill_replicas) == 1:
        return
    if "routing" not in load:
        yield from described.router_gaps
    if described.router and "routing" not in load:
        yield f"the router `{described.router}`, for which {described.routing or 'round_robin'} stands in"
    if "shared_tier" not in load and 1 < described.lmcache_servers < described.replicas:
        servers = f"{described.lmcache_servers} LMCache servers"
        yield f"the sharing of {servers} by {replicas} replicas, each of which gets its own here"


def parse_load(document: Document, engine: EngineKey) -> Load:
    """Parse a case's `load` key. The deployment file has the defaults for the replicas and the router."""
    described, stated = engine.described, document["load"]
    has_choice = max(described.replicas, described.prefill_replicas) > 1 or described.routing == "dynamo"
    replicas = stated.get("replicas", described.replicas) + described.prefill_replicas
    is_the_files_router = stated.get("routing", described.routing) == described.routing
    router = (to_builtins(described.router_settings) if is_the_files_router else {}) | stated.get(
        "router", {}
    )
    defaults = {
        "replicas": described.replicas,
        "prefill_replicas": described.prefill_replicas,
        "routing": described.routing if has_choice else None,
        "shared_tier": replicas > 1 and _is_tier_shared(engine, "lmcache" in document),
    }
    load = convert(defaults | stated | {"router": router or None}, Load)
    if load.shared_tier and not (engine.deployment.connector and engine.deployment.connector.can_be_shared):
        raise InputError(
            "load.shared_tier: replicas can share only LMCache's server or vLLM's filesystem tier, and this "
            "case has neither. Add one, or remove the key."
        )
    return load


def _is_tier_shared(engine: EngineKey, has_lmcache_key: bool) -> bool:
    """Return whether the deployment says that all its replicas use one tier."""
    described, connector = engine.described, engine.deployment.connector
    if connector and connector.kind is LmcacheServer:
        if described.lmcache_servers:
            return described.lmcache_servers == 1 < described.replicas
        return not has_lmcache_key  # The flags of all replicas then name the same address.
    return bool(connector and connector.has_filesystem and described.shares_filesystem)


def cache_size_flags_text(flags: tuple[Flag, ...]) -> str:
    """Return the flags that set the cache size in a deployment file, as one string."""
    return " ".join(word for flag in flags if flag.setting in CACHE_SIZE_FLAGS for word in flag.words)


def _drop_replaced_cache_size(
    flags: tuple[Flag, ...], cache: GuessedCache | MeasuredCache | None
) -> tuple[Flag, ...]:
    """Drop the deployment file's cache size flags, if `engine.cache` was written to replace exactly these."""
    if isinstance(cache, MeasuredCache) and cache.replaces == cache_size_flags_text(flags):
        return tuple(flag for flag in flags if flag.setting not in CACHE_SIZE_FLAGS)
    return flags


def _read_config(
    engine: Document, folder: Path, overridden: set[str], replacement_file: Path | None
) -> DescribedDeployment:
    """Read the deployment file in `engine.config`, or its replacement, which must serve the same model."""
    if "config" not in engine:
        return _NO_DEPLOYMENT_FILE
    variables = {name: str(value) for name, value in engine.get("set", {}).items()}
    config_file = DeploymentFile(
        folder / user_path(engine["config"]),
        engine.get("service"),
        variables,
        overridden | set(engine.get("env", ())),
    )
    described = read_deployment(config_file)
    if replacement_file is None or replacement_file.resolve() == config_file.path.resolve():
        return described
    replacement = read_deployment(replace(config_file, path=replacement_file))
    if len({Path(flag_text(side.flags, MODEL_FLAG, "")).name for side in (described, replacement)}) > 1:
        raise InputError(
            f"{replacement_file} serves another model than {config_file.path}, but both sides of a gate "
            "must serve the same model. Run `kvconform init` on the new file."
        )
    return replace(replacement, files=(*described.files, *replacement.files))
