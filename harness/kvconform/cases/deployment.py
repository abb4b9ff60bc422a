"""What a case asks to be served."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from decimal import Decimal
from pathlib import Path

from kvconform.cases.flags import Flag, last_of
from kvconform.errors import InputError
from kvconform.models.profiles import Profile
from kvconform.support import limits
from kvconform.support.documents import Document, parse_json

SIZE_FLAGS = {
    "block_size": "--block-size",
    "num_blocks": "--num-gpu-blocks-override",
    "max_model_len": "--max-model-len",
}
CACHING_FLAG = "--enable-prefix-caching"
ADAPTERS_FLAG = "--enable-lora"
TP_FLAG = "--tensor-parallel-size"
_MULTIPLES = {"": 1, "k": 10**3, "m": 10**6, "g": 10**9, "K": 2**10, "M": 2**20, "G": 2**30}
_LEFT_TO_VLLM = ("auto", "-1", "None")


@dataclass(frozen=True)
class Lmcache:
    """With no capacity, it has ample room."""

    num_chunks: int | None = None
    gib: float | None = None
    transfer_mode: str | None = None
    """By default, the one that a GPU uses."""

    @property
    def is_ample(self) -> bool:
        return not (self.num_chunks or self.gib)


@dataclass(frozen=True)
class Offload:
    """vLLM's own CPU tier. One of the two gives its capacity."""

    num_tokens: int | None = None
    gib: float | None = None


TierRequest = Lmcache | Offload
"""The tiers that a case can ask for."""


@dataclass(frozen=True)
class Deployment:
    """Cases with equal deployments share a server. None leaves a choice to the engine."""

    profile: Profile
    block_size: int | None = None
    num_blocks: int | None = None
    max_model_len: int | None = None
    prefix_caching: bool = True
    flags: tuple[Flag, ...] = ()
    """The team's own serve flags, apart from those that the three sizes above stand for."""
    tiers: tuple[TierRequest, ...] = ()
    tp: int = 1
    dp: int = 1
    """Data-parallel ranks, each an engine with a cache of its own."""
    hardware: str | None = None
    publishes_events: bool = False
    takes_images: bool = False
    chats: bool = False
    """It gets chat requests, and so needs a template."""
    chat_template: Path | None = None
    """In place of the tokenizer's."""
    reserved_for: str | None = None
    """A case whose aborts may leave the server unfit for another."""
    is_probe: bool = False
    """Its cache and its length are what the probes need, whatever flags the cases get."""
    notes: tuple[str, ...] = field(default=(), compare=False, repr=False)

    @property
    def lmcache(self) -> Lmcache | None:
        return next((tier for tier in self.tiers if isinstance(tier, Lmcache)), None)

    @property
    def offload(self) -> Offload | None:
        return next((tier for tier in self.tiers if isinstance(tier, Offload)), None)

    @property
    def sizes_a_tier(self) -> bool:
        """Only a server of ours can then run it."""
        return bool(self.offload or (self.lmcache and not self.lmcache.is_ample))

    @property
    def takes_adapters(self) -> bool:
        flag = last_of(self.flags, ADAPTERS_FLAG)
        return flag is not None and flag.is_on

    @property
    def template_kwargs(self) -> Document:
        flag = last_of(self.flags, "--default-chat-template-kwargs")
        if flag and "." in flag.name:
            raise InputError(f"{flag.setting}: write it as one JSON object")
        kwargs = parse_json(" ".join(flag.values), flag.name) if flag else {}
        return kwargs if isinstance(kwargs, dict) else {}


def deployment_of(
    profile: Profile,
    sizes: dict[str, int],
    prefix_caching: bool | None,
    flags: tuple[Flag, ...],
) -> Deployment:
    """The case's own keys win over its flags, so that a matrix can vary one setting of a real config."""
    sizes, notes = dict(sizes), []
    for key, name in SIZE_FLAGS.items():
        if (flag := last_of(flags, name)) and (size := size_in(flag)) and sizes.setdefault(key, size) != size:
            notes.append(f"{name} is overridden by engine.{key}.")
    caching = last_of(flags, CACHING_FLAG)
    if prefix_caching is None:
        prefix_caching = caching is None or caching.is_on
    elif caching and caching.is_on != prefix_caching:
        notes.append(f"{CACHING_FLAG} is overridden by engine.prefix_caching.")
    # Asking for caching outright is kept: it differs from leaving it to the release's default.
    absorbed = [
        *SIZE_FLAGS.values(),
        *([] if prefix_caching and caching and caching.is_on else [CACHING_FLAG]),
    ]
    return Deployment(
        profile,
        sizes.get("block_size"),
        sizes.get("num_blocks"),
        sizes.get("max_model_len"),
        prefix_caching,
        tuple(flag for flag in flags if flag.setting not in absorbed),
        notes=tuple(notes),
    )


def longest_request(profile: Profile, flags: Sequence[Flag]) -> int:
    """A team's flags may stretch the model's own length, as by YaRN."""
    flag = last_of(flags, SIZE_FLAGS["max_model_len"])
    return (flag and size_in(flag)) or profile.max_model_len


def overridden(deployment: Deployment, flags: Sequence[Flag]) -> Deployment:
    """With the sizes and the caching that these flags put in place of its own."""
    sizes: Document = {
        key: size_in(flag) for key, name in SIZE_FLAGS.items() if (flag := last_of(flags, name))
    }
    caching = last_of(flags, CACHING_FLAG)
    return replace(
        deployment, prefix_caching=caching.is_on if caching else deployment.prefix_caching, **sizes
    )


def size_in(flag: Flag, most: int = limits.PROMPT_TOKENS) -> int | None:
    """vLLM takes 32k for 32,000 and 32K for 32,768."""
    text = " ".join(flag.values)
    if text in _LEFT_TO_VLLM:
        return None
    found = re.fullmatch(r"(\d{1,18}(?:\.\d{1,6})?)([kmgKMG]?)", text)
    size = Decimal(found[1]) * _MULTIPLES[found[2]] if found else 0
    if not 1 <= size <= most or size % 1:
        raise InputError(f"{flag.name} takes a whole number from 1 to {most:,}, not {text!r}")
    return int(size)
