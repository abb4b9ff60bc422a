"""Flags and settings as they may be stored: with no path, address or secret."""

import json
import re
from contextlib import suppress
from dataclasses import replace
from typing import Any

from kvconform.cases.flags import Flag
from kvconform.support.documents import compact_json
from kvconform.targets.http import without_secrets

MASK = "[masked]"
_SECRET_NAME = re.compile(r"(key|token|secret|password|credentials?|authorization|host|ip|addr(ess)?)$", re.I)
_PLACE = re.compile(r"[/\\]|^~")


def masked(name: str, value: Any) -> Any:
    if isinstance(value, dict):
        return {masked("", key): masked(key, item) for key, item in value.items()}
    if isinstance(value, list):
        return [masked(name, item) for item in value]
    if not isinstance(value, str):
        return value
    return MASK if _SECRET_NAME.search(name) or _PLACE.search(value) else without_secrets(value)


def masked_flag(flag: Flag) -> Flag:
    def masked_text(text: str) -> str:
        with suppress(ValueError, RecursionError):
            if isinstance(document := json.loads(text), dict | list):
                return compact_json(masked(flag.name, document))
        return str(masked(flag.name, text))

    return replace(flag, values=tuple(map(masked_text, flag.values)))
