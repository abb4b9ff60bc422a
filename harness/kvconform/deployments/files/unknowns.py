"""Values that a file does not hold. Each goes on as a mark, and is an error only where it would matter."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field

from kvconform.errors import InputError
from kvconform.flags.variables import may_be_secret
from kvconform.support import limits

# From Unicode's private use. A wide mark may stand for any number of words, and a narrow one for one.
_NARROW, _WIDE, _LINE, _CLOSE = "\ue000", "\ue003", "\ue004", "\ue001"
_MARK = re.compile(f"[{_NARROW}{_WIDE}]([^{_LINE}{_CLOSE}]*)(?:{_LINE}(\\d+))?{_CLOSE}")
COMPUTED, TEMPLATE = "(computed)", "(template)"
"""These stand in place of a variable's name."""
RENDER_IT = "Give what it renders to, as from `helm template`."


class UnknownValue(InputError):
    """A value that matters is not in the file."""

    def __init__(self, message: str, variable: str | None = None) -> None:
        """`variable` is the one that --set would give it by, if there is one."""
        super().__init__(message)
        self.variable = variable


def unknown(name: str, line: int | None = None) -> str:
    """Return the mark of a value. `line` is where a script sets it in a way that is not followed."""
    return f"{_NARROW}{name}{f'{_LINE}{line}' if line else ''}{_CLOSE}"


def widened(text: str) -> str:
    return text.replace(_NARROW, _WIDE)


def narrowed(text: str) -> str:
    return text.replace(_WIDE, _NARROW)


def is_wide(text: str) -> bool:
    """Return whether the text may stand for no word or for several."""
    return _WIDE in text


def unknown_in(text: str) -> str | None:
    """Return the name in the text's first mark."""
    return found[1] if (found := _MARK.search(text)) else None


def known_part(text: str) -> str:
    return _MARK.sub("", text)


def unless_secret(name: str, value: str) -> str:
    """Return a variable's value, or a mark in its place if its name is that of a secret.

    The star before the mark shows that the value is not empty. A short number stays, since names such as
    LONG_PREFILL_TOKEN_THRESHOLD look like those of secrets.
    """
    is_harmless = re.fullmatch(r"\d{0,6}|[Tt]rue|[Ff]alse", value) or value.lstrip().startswith("--")
    return f"*{unknown(name)}" if may_be_secret(name) and not (is_harmless or unknown_in(value)) else value


def require_known(text: str, what: str, other_way: str = "") -> str:
    """Return the text if it has no mark. `other_way` says how to give a value that has no variable."""
    if not (mark := _MARK.search(text)):
        return text
    name, line = mark[1], mark[2]
    if name == TEMPLATE:
        raise UnknownValue(f"{what} is a template. {RENDER_IT}")
    if name == COMPUTED:
        fix = other_way or "Assign it to a variable, and give that with --set NAME=VALUE."
        where = f" on line {line} of the script" if line else ""
        raise UnknownValue(f"{what} comes from a command or an expansion{where} that is not evaluated. {fix}")
    if may_be_secret(name):
        raise UnknownValue(
            f"{what} depends on ${name}, and kvconform takes no secret. Leave it out of a copy."
        )
    why = (
        f"which only running line {line} of the script would tell"
        if line
        else "whose value is not in the file"
    )
    raise UnknownValue(
        f"{what} depends on ${name}, {why}. Give it with --set {name}=VALUE, "
        f"or with --set {name}= if it is empty.",
        name,
    )


@dataclass
class ReadingBudget:
    """The work that reading a file may take. Loops and variables can make a short file very long."""

    steps: int = limits.SCRIPT_STEPS
    characters: int = limits.SCRIPT_EXPANSION

    def spend(self, characters: int = 0, steps: int = 1) -> None:
        self.steps, self.characters = self.steps - steps, self.characters - characters
        if self.steps < 0 or self.characters < 0:
            raise ReadingBudgetExceeded(
                f"it comes to over {limits.SCRIPT_STEPS:,} steps or "
                f"{limits.SCRIPT_EXPANSION:,} characters as it is read, which is the limit"
            )

    def expansion(self, text: str) -> str:
        """Count a variable's value each time that it is put into a word, and return it."""
        self.spend(len(text), steps=0)
        return text


class ReadingBudgetExceeded(InputError):
    """A file takes more than its budget to read."""


@dataclass(frozen=True)
class ExternalVariables:
    """What the user says of the variables that a file reads. kvconform's own environment is never asked."""

    given: Mapping[str, str]
    taken_as_unset: dict[str, None] = field(default_factory=dict)
    budget: ReadingBudget = field(default_factory=ReadingBudget)

    def value(self, name: str, line: int | None = None) -> str:
        return self.given.get(name, unknown(name, line))

    def if_set(self, name: str) -> str | None:
        """Return a variable's value at a place where the file provides for its absence."""
        if name not in self.given:
            self.taken_as_unset[name] = None
        return self.given.get(name)


def uses_its_word(value: str | None, operator: str) -> bool:
    """Return whether ${NAME:-word}, or another form that shells and compose share, stands for its word."""
    is_absent = value is None or (not value and operator.startswith(":"))
    return is_absent != operator.endswith("+")
