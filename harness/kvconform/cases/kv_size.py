"""The size of a token's KV under a team's serve flags, for what is sized before an engine can be asked."""

from collections.abc import Sequence

from kvconform.cases.deployment import TP_FLAG, size_in
from kvconform.cases.flags import Flag, last_of
from kvconform.models import shape
from kvconform.models.profiles import Profile

_FULL_PRECISION = ("float", "float32")
_HALF_PRECISION = ("float16", "bfloat16")


def real_bytes_per_token(profile: Profile, flags: Sequence[Flag]) -> int:
    """On all the GPUs of one engine."""
    return shape.kv_bytes_per_token(profile.config, _bytes_per_value(flags))


def bytes_per_token_on_a_gpu(profile: Profile, flags: Sequence[Flag], tp: int = 1) -> int:
    """What --kv-cache-memory-bytes pays for. A case's own `tp` wins over the flag."""
    flag = last_of(flags, TP_FLAG)
    gpus = tp if tp > 1 else (flag and size_in(flag)) or 1
    return real_bytes_per_token(profile, flags) // shape.kv_shards(profile.config, gpus)


def _bytes_per_value(flags: Sequence[Flag]) -> int:
    cache_type = _type_in(flags, "--kv-cache-dtype")
    if cache_type == "auto":
        return 4 if _type_in(flags, "--dtype") in _FULL_PRECISION else 2
    # Exact for fp8, and only near for the other quantized types.
    return 2 if cache_type in _HALF_PRECISION else 1


def _type_in(flags: Sequence[Flag], name: str) -> str:
    flag = last_of(flags, name)
    return "".join(flag.values) if flag else "auto"
