"""A team's deployment, from its file and from what its server says."""

import os
import re
from dataclasses import dataclass, replace
from pathlib import Path

from msgspec import to_builtins

from kvconform.cases.engine import EngineKey, engine_for, unknown_gpu
from kvconform.deployments.deployment import Deployment
from kvconform.deployments.files.fleet import REPLICAS
from kvconform.deployments.files.reading import DeploymentFile, defaults_taken, read_deployment, values_needed
from kvconform.deployments.files.startup_log import LoggedCacheSize
from kvconform.deployments.files.unknowns import require_known
from kvconform.deployments.serving import ExtraFlags, as_served
from kvconform.errors import InputError
from kvconform.flags.parsing import MODEL_FLAG, Flag, last_of, local_folder, merged
from kvconform.flags.reserved import is_ignored
from kvconform.flags.variables import may_be_secret
from kvconform.installation import images
from kvconform.models.describe import describe_model
from kvconform.models.hardware import Hardware
from kvconform.models.profiles import Profile, is_profile, load_profile, profile_for
from kvconform.onboarding.from_startup_log import LoggedDeployment, logged_deployment
from kvconform.support.documents import Document
from kvconform.support.secrets import holds_credentials
from kvconform.weightless.protocol import Routing

DEFAULT_MODEL = "qwen30"
_SECRET_FLAG = re.compile(r"--(api.key|hf.token)")


@dataclass(frozen=True)
class InitOptions:
    """By `init`'s command line."""

    folder: Path
    file: Path | None
    service: str | None
    values: dict[str, str]
    flags: tuple[Flag, ...]
    hardware: str | Hardware | None
    model: str | None
    figures: LoggedCacheSize | None
    trust_remote_code: bool
    has_a_log: bool = False
    replicas: int | None = None
    routing: Routing | None = None

    @property
    def load_keys(self) -> Document:
        return {
            key: value for key, value in (("replicas", self.replicas), ("routing", self.routing)) if value
        }


@dataclass(frozen=True)
class UserDeployment:
    told: InitOptions
    profile: Profile
    model: str
    """As the team names it."""
    keys: Document
    """Of `engine`, in each of its cases."""
    assumed: list[str]

    def engine(self, more: Document | None = None) -> EngineKey:
        # The folder is yet to be made, so no path leads through it.
        keys = self.with_keys(more or {}) | ({"config": str(self.told.file)} if self.told.file else {})
        engine = engine_for(self.profile, {"engine": keys, "load": self.told.load_keys}, Path())
        told: Document = self.told.load_keys | ({"router": None} if self.told.routing else {})
        return replace(engine, described=replace(engine.described, **told))

    def with_keys(self, more: Document) -> Document:
        arguments = [*self.keys.get("args", ()), *more.get("args", ())]
        return self.keys | more | ({"args": arguments} if arguments else {})

    def served(self, more: Document) -> Deployment:
        return as_served(self.engine(more).deployment, ExtraFlags(), release_of(self))


def release_of(team: UserDeployment) -> str | None:
    image, figures = team.engine().described.image, team.told.figures
    return (image and images.release_in(image)) or (figures.version if figures else None)


def relative_to(folder: Path, path: Path) -> str:
    return os.path.relpath(path.resolve(), folder.resolve())


def team_of(told: InitOptions) -> UserDeployment:
    keys: Document = {}
    flags = told.flags
    assumed: list[str] = []
    if told.file:
        overridden = {*(flag.setting for flag in flags), *([MODEL_FLAG] if told.model else [])}
        overridden |= {REPLICAS} if told.replicas else set()
        reading = DeploymentFile(told.file, told.service, told.values, overridden)
        described, needed = read_deployment(reading), values_needed(reading)
        _refuse_secrets(needed)
        if described.unknown_gpu and not told.hardware:
            raise InputError(f"{told.file}: {unknown_gpu(described)} Name it or describe it with --hardware.")
        keys = {"config": relative_to(told.folder, told.file), "service": told.service, "set": needed}
        assumed += described.assumed
        if unset := ", ".join(f"${name}" for name in defaults_taken(reading)):
            assumed.append(
                f"These are not set, so the file's defaults hold: {unset}. --set NAME=VALUE gives one."
            )
        named = last_of(merged(described.flags, flags), MODEL_FLAG)
    else:
        given = {flag.setting for flag in flags}
        # A server's metrics tell its cache's size, and no flags.
        logged = (
            logged_deployment(told.figures, given) if told.has_a_log and told.figures else LoggedDeployment()
        )
        flags, named, keys = merged(logged.flags, flags), None, {"env": dict(logged.env)}
        assumed += logged.assumed
        if told.has_a_log and not told.replicas:
            assumed.append("There is one replica. --replicas N and --routing give others.")
    named = (
        named or last_of(flags, MODEL_FLAG) or last_of(told.figures.flags if told.figures else (), MODEL_FLAG)
    )
    model = told.model or (require_known(named.values[0], "the model") if named else DEFAULT_MODEL)
    if not (told.model or named):
        assumed.append(f"The model is {DEFAULT_MODEL}. --model names yours.")
    kept = [flag for flag in flags if flag.setting != MODEL_FLAG and not is_ignored(flag.setting)]
    for flag in kept:
        if holds_credentials(" ".join(flag.words)):
            raise InputError(
                f"--vllm-arg={flag.name}: its value would be kept in the cases, so leave the secret out of it"
            )
    keys |= {"args": [word for flag in kept for word in flag.words], "hardware": to_builtins(told.hardware)}
    return UserDeployment(
        told, _profile(model, told), model, {key: value for key, value in keys.items() if value}, assumed
    )


def _refuse_secrets(values: dict[str, str]) -> None:
    for name, value in values.items():
        if value and (may_be_secret(name) or _SECRET_FLAG.search(value) or holds_credentials(value)):
            raise InputError(
                f"--set {name}: its value would be kept in the cases, so leave the secret out of it"
            )


def _profile(model: str, told: InitOptions) -> Profile:
    if is_profile(model):
        return load_profile(model)
    if told.model:
        return describe_model(model, None, told.trust_remote_code)
    name = local_folder(told.file.parent if told.file else Path(), model)
    try:
        return profile_for(name) or describe_model(name, None, told.trust_remote_code)
    except InputError as error:
        shown = (
            "is at an address"
            if "://" in model
            else f"{model} is out of reach ({str(error).partition('. ')[0]})"
        )
        raise InputError(
            f"the deployment's model {shown}. Give --model its hub name, "
            "or a folder with its config.json and tokenizer."
        ) from None
