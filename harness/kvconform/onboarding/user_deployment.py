"""Reads the user's deployment from its file, its start-up log or its running server."""

import os
import re
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from msgspec import to_builtins

from kvconform.cases.engine import EngineKey, describe_unknown_gpu, parse_engine_key
from kvconform.deployments.deployment import Deployment
from kvconform.deployments.files.fleet import REPLICAS_SETTING
from kvconform.deployments.files.reading import (
    DeploymentFile,
    needed_values,
    read_deployment,
    variables_assumed_unset,
)
from kvconform.deployments.files.startup_log import LoggedCacheSize
from kvconform.deployments.files.unknowns import require_known
from kvconform.deployments.serving import ExtraFlags, resolve_deployment
from kvconform.errors import InputError
from kvconform.flags.parsing import MODEL_FLAG, Flag, last_flag, merge_flags, resolve_local_folder
from kvconform.flags.reserved import is_ignored
from kvconform.flags.variables import may_be_secret
from kvconform.installation import images
from kvconform.models.describe import describe_model
from kvconform.models.hardware import Hardware
from kvconform.models.profiles import Profile, is_profile, load_profile, profile_for
from kvconform.onboarding.from_startup_log import LoggedDeployment, logged_deployment
from kvconform.support.documents import Document
from kvconform.support.secrets import holds_credentials
from kvconform.traces.trace import Ints, Trace
from kvconform.weightless.protocol import Routing

DEFAULT_MODEL = "qwen30"
_SECRET_FLAG = re.compile(r"--(api.key|hf.token)")


@dataclass(frozen=True)
class InitOptions:
    """What the command line of `init` says about the user's deployment."""

    folder: Path
    file: Path | None
    service: str | None
    values: dict[str, str]
    flags: tuple[Flag, ...]
    hardware: str | Hardware | None
    model: str | None
    logged_size: LoggedCacheSize | None
    trust_remote_code: bool
    has_startup_log: bool = False
    replicas: int | None = None
    routing: Routing | None = None

    @property
    def load_keys(self) -> Document:
        """The keys of a case's `load` that --replicas and --routing set."""
        return {
            key: value for key, value in (("replicas", self.replicas), ("routing", self.routing)) if value
        }


@dataclass(frozen=True)
class UserDeployment:
    """The user's deployment as `init` read it, with what was assumed where it says nothing."""

    options: InitOptions
    profile: Profile
    model: str
    """The model's name as the user gave it."""
    engine_keys: Document
    """The keys under `engine` that every case on this deployment has."""
    assumed: list[str]

    def engine(self, extra_keys: Document | None = None) -> EngineKey:
        """Return the parsed `engine` key of a case on this deployment, with any extra keys added."""
        # The cases folder does not exist yet, so the file's path cannot be relative to it.
        engine_keys = self.with_keys(extra_keys or {}) | (
            {"config": str(self.options.file)} if self.options.file else {}
        )
        engine = parse_engine_key(
            self.profile, {"engine": engine_keys, "load": self.options.load_keys}, Path()
        )
        overrides: Document = self.options.load_keys | ({"router": None} if self.options.routing else {})
        return replace(engine, described=replace(engine.described, **overrides))

    def with_keys(self, extra_keys: Document) -> Document:
        """Return the deployment's `engine` keys merged with `extra_keys`. Their `args` are concatenated."""
        arguments = [*self.engine_keys.get("args", ()), *extra_keys.get("args", ())]
        return self.engine_keys | extra_keys | ({"args": arguments} if arguments else {})

    def served(self, extra_keys: Document) -> Deployment:
        """Return the deployment as a weightless server runs it, with `extra_keys` added to its `engine`."""
        return resolve_deployment(self.engine(extra_keys).deployment, ExtraFlags(), release_of(self))

    def engine_of_each_request(self, trace: Trace) -> Ints:
        """Return roughly where each request goes, for estimates. Cache-aware routers keep sessions."""
        engine = self.engine()
        described = engine.described
        keeps_sessions = (
            described.routing not in (None, "round_robin", "least_loaded", "random")
            or described.replicas == 1
        )
        engines: Ints = trace.sessions if keeps_sessions else np.arange(len(trace))
        return engines % (described.replicas * engine.deployment.dp)


def release_of(user_deployment: UserDeployment) -> str | None:
    """Return the deployment's vLLM version, from its image or else from its server or log, if known."""
    image = user_deployment.engine().described.image
    if image and (release := images.find_release(image)):
        return release
    return user_deployment.options.logged_size.version if user_deployment.options.logged_size else None


def relative_to(folder: Path, path: Path) -> str:
    return os.path.relpath(path.resolve(), folder.resolve())


def read_user_deployment(options: InitOptions) -> UserDeployment:
    """Read the user's deployment from the file, the log and the flags that `init` was given."""
    engine_keys: Document = {}
    flags = options.flags
    assumed: list[str] = []
    if options.file:
        overridden = {*(flag.setting for flag in flags), *([MODEL_FLAG] if options.model else [])}
        if options.replicas:
            overridden.add(REPLICAS_SETTING)
        reading = DeploymentFile(options.file, options.service, options.values, overridden)
        described = read_deployment(reading)
        needed = needed_values(reading)
        _refuse_secrets(needed)
        if described.unknown_gpu and not options.hardware:
            raise InputError(
                f"{options.file}: {describe_unknown_gpu(described)} Name it or describe it with --hardware."
            )
        engine_keys = {
            "config": relative_to(options.folder, options.file),
            "service": options.service,
            "set": needed,
        }
        assumed += described.assumed
        if unset := ", ".join(f"${name}" for name in variables_assumed_unset(reading)):
            assumed.append(
                f"These variables are not set, so the file's defaults hold: {unset}. "
                "Set one with --set NAME=VALUE."
            )
        model_flag = last_flag(merge_flags(described.flags, flags), MODEL_FLAG)
    else:
        overridden_flags = {flag.setting for flag in flags}
        # Only a log shows flags. A server's metrics give just the size of its cache.
        logged = (
            logged_deployment(options.logged_size, overridden_flags)
            if options.has_startup_log and options.logged_size
            else LoggedDeployment()
        )
        flags = merge_flags(logged.flags, flags)
        model_flag = None
        engine_keys = {"env": dict(logged.env)}
        assumed += logged.assumed
        if options.has_startup_log and not options.replicas:
            assumed.append("There is one replica. If you run more, give --replicas N and --routing.")
    model_flag = (
        model_flag
        or last_flag(flags, MODEL_FLAG)
        or last_flag(options.logged_size.flags if options.logged_size else (), MODEL_FLAG)
    )
    model = options.model or (
        require_known(model_flag.values[0], "the model") if model_flag else DEFAULT_MODEL
    )
    if not (options.model or model_flag):
        assumed.append(f"The model is {DEFAULT_MODEL}. Name yours with --model.")
    kept = [flag for flag in flags if flag.setting != MODEL_FLAG and not is_ignored(flag.setting)]
    for flag in kept:
        if holds_credentials(" ".join(flag.words)):
            raise InputError(
                f"--vllm-arg={flag.name}: its value would be kept in the cases, so leave the secret out of it"
            )
    engine_keys |= {
        "args": [word for flag in kept for word in flag.words],
        "hardware": to_builtins(options.hardware),
    }
    return UserDeployment(
        options,
        _find_profile(model, options),
        model,
        {key: value for key, value in engine_keys.items() if value},
        assumed,
    )


def _refuse_secrets(values: dict[str, str]) -> None:
    """Raise InputError for a value of --set that looks like a secret, because the cases would store it."""
    for name, value in values.items():
        if value and (may_be_secret(name) or _SECRET_FLAG.search(value) or holds_credentials(value)):
            raise InputError(
                f"--set {name}: its value would be kept in the cases, so leave the secret out of it"
            )


def _find_profile(model: str, options: InitOptions) -> Profile:
    """Return the model's profile: an existing one, or else a new one from the model's config."""
    if is_profile(model):
        return load_profile(model)
    if options.model:
        return describe_model(model, None, options.trust_remote_code)
    name = resolve_local_folder(options.file.parent if options.file else Path(), model)
    try:
        return profile_for(name) or describe_model(name, None, options.trust_remote_code)
    except InputError as error:
        if "://" in model:  # A URL may hold a login, so it is not quoted.
            shown = "is at a URL, which kvconform does not open"
        else:
            shown = f"{model} is out of reach ({str(error).partition('. ')[0]})"
        raise InputError(
            f"the deployment's model {shown}. Give --model its hub name, "
            "or a folder with its config.json and tokenizer."
        ) from None
