"""A case's `engine` key, with the deployment file that it names."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from msgspec import convert

from kvconform.connectors.lmcache import LmcacheServer
from kvconform.deployments.deployment import SIZE_FLAGS, Deployment, GuessedCache, MeasuredCache
from kvconform.deployments.features import deployment_of, with_features
from kvconform.deployments.files.fleet import REPLICAS, DescribedDeployment
from kvconform.deployments.files.reading import DeploymentFile, read_deployment
from kvconform.deployments.overrides import CACHE_SIZE_FLAGS, overridden_by, stated_in
from kvconform.errors import InputError
from kvconform.flags.parsing import (
    MODEL_FLAG,
    Flag,
    local_folder,
    merged,
    parse_flags,
    text_of,
    with_draft_model,
)
from kvconform.flags.variables import as_variables
from kvconform.models.hardware import hardware_in_case
from kvconform.models.profiles import Profile, load_profile
from kvconform.support.documents import Document
from kvconform.support.files import user_path

GUESS_ENDS = ("low", "high")
_NOTHING = DescribedDeployment("", ())


@dataclass(frozen=True)
class EngineKey:
    deployment: Deployment
    described: DescribedDeployment
    """What `engine.config` holds."""
    files: tuple[Path, ...]


def engine_of(document: Document, folder: Path, other_file: Path | None = None) -> EngineKey:
    """`other_file` takes the place of the one that `engine.config` names."""
    return engine_for(load_profile(document["model"], folder), document, folder, other_file)


def engine_for(
    profile: Profile, document: Document, folder: Path, other_file: Path | None = None
) -> EngineKey:
    engine, files = document["engine"], []

    def find(name: str) -> Path:
        files.append(folder / user_path(name))
        return files[-1]

    sizes = {key: engine[key] for key in SIZE_FLAGS if key in engine}
    given = engine.get("cache")
    cache = GuessedCache(given) if given in GUESS_ENDS else convert(given, MeasuredCache | None)
    try:
        arguments = parse_flags(engine.get("args", ()), find)
        overridden = overridden_by(document, arguments)
        settled = {MODEL_FLAG, *(flag.setting for flag in arguments), *({REPLICAS} & overridden)}
        described = _described(engine, folder, settled, other_file)
        own = [
            flag
            for flag in _without_a_replaced_size(described.flags, cache)
            if not (flag.name == MODEL_FLAG and flag.values[0] in profile.served_names)
        ]
        flags = with_draft_model(merged(own, arguments), lambda name: local_folder(folder, name))
        deployment = deployment_of(profile, sizes, engine.get("prefix_caching"), flags)
    except InputError as error:
        raise InputError(f"engine: {error}") from None
    longest = max(deployment_of(profile, {}, None, flags).longest_request, profile.max_model_len)
    if engine.get("max_model_len", 0) > longest:
        raise InputError(f"engine.max_model_len: over {profile.name}'s {longest} tokens")
    deployment = replace(
        deployment,
        tp=document.get("tp", 1),
        hardware=hardware_in_case(engine.get("hardware", described.hardware)),
        env=as_variables(dict(described.env) | engine.get("env", {})),
        cache=cache,
        stated=tuple(stated_in(described).items()),
        overridden=frozenset(overridden),
    )
    if isinstance(cache, GuessedCache) and described.unknown_gpu and "hardware" not in engine:
        raise InputError(f"engine: {unknown_gpu(described)} Give it as engine.hardware.")
    if "load" in document and described.prefill_replicas:
        document = document | {"load": {"prefill_replicas": described.prefill_replicas} | document["load"]}
    deployment = with_features(deployment, document, described.lmcache)
    uncovered = (*deployment.uncovered, *described.uncovered, *_stood_in_for(described, deployment, document))
    return EngineKey(replace(deployment, uncovered=uncovered), described, (*described.files, *files))


def unknown_gpu(described: DescribedDeployment) -> str:
    return f"the file names its GPU as {described.unknown_gpu}, which is not one GPU that kvconform knows."


def _stood_in_for(
    described: DescribedDeployment, deployment: Deployment, document: Document
) -> Iterator[str]:
    """Yield the parts of a deployment that a case under load runs only in a simpler form."""
    if (load := document.get("load")) is None:
        return
    if described.unknown_gpu and not deployment.hardware:
        yield f"the speed of the GPU {described.unknown_gpu}"
    if (replicas := load.get("replicas", described.replicas)) == 1:
        return
    if described.router and "routing" not in load:
        yield f"the router `{described.router}`, for which {described.routing or 'round_robin'} stands in"
    is_private = described.has_lmcache_for_each or "lmcache" in document
    if deployment.tier and deployment.tier.kind is LmcacheServer and not is_private:
        yield f"the sharing of one LMCache server by {replicas} replicas, each of which gets its own here"


def stated_size(flags: tuple[Flag, ...]) -> str:
    """Return the flags by which a deployment file sizes its cache, as text."""
    return " ".join(word for flag in flags if flag.setting in CACHE_SIZE_FLAGS for word in flag.words)


def _without_a_replaced_size(
    flags: tuple[Flag, ...], cache: GuessedCache | MeasuredCache | None
) -> tuple[Flag, ...]:
    if isinstance(cache, MeasuredCache) and cache.replaces == stated_size(flags):
        return tuple(flag for flag in flags if flag.setting not in CACHE_SIZE_FLAGS)
    return flags


def _described(
    engine: Document, folder: Path, overridden: set[str], other_file: Path | None
) -> DescribedDeployment:
    if "config" not in engine:
        return _NOTHING
    given = {name: str(value) for name, value in engine.get("set", {}).items()}
    own = DeploymentFile(
        folder / user_path(engine["config"]),
        engine.get("service"),
        given,
        overridden | set(engine.get("env", ())),
    )
    described = read_deployment(own)
    if other_file is None or other_file.resolve() == own.path.resolve():
        return described
    other = read_deployment(replace(own, path=other_file))
    if len({Path(text_of(one.flags, MODEL_FLAG, "")).name for one in (described, other)}) > 1:
        raise InputError(
            f"{other_file} serves another model than {own.path}, and a gate compares one model with itself. "
            "Run `kvconform init` on the new file."
        )
    return replace(other, files=(*described.files, *other.files))
