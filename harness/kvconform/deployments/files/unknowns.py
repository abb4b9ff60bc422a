"""Placeholders for values that a deployment file uses but does not give, such as $TP or $(nproc).

Each unknown value is carried through the text as a *mark*. A mark is an error only if it reaches a setting
that matters.
"""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field

from kvconform.errors import InputError
from kvconform.flags.variables import may_be_secret
from kvconform.support import limits

# Marks are delimited by private-use Unicode characters. A narrow mark stands for exactly one shell word,
# and a wide mark for any number of words.
_NARROW = "\ue000"
_WIDE = "\ue003"
_LINE = "\ue004"
_CLOSE = "\ue001"
_MARK = re.compile(f"[{_NARROW}{_WIDE}]([^{_LINE}{_CLOSE}]*)(?:{_LINE}(\\d+))?{_CLOSE}")
# A mark has one of these in place of a variable's name if its value comes from a command or a template.
COMPUTED = "(computed)"
TEMPLATE = "(template)"
RENDER_ADVICE = "Give the rendered file instead, such as the output of `helm template`."


class UnknownValue(InputError):
    """`UnknownValue` is raised when a deployment file does not give a value that matters."""

    def __init__(self, message: str, variable: str | None = None) -> None:
        """Create the error. `variable` is the name under which --set can give the value, if there is one."""
        super().__init__(message)
        self.variable = variable


def unknown(name: str, line: int | None = None) -> str:
    """Return the mark for the unknown value of the variable `name`.

    `line` is where a script sets the variable in a way that kvconform does not follow.
    """
    location = f"{_LINE}{line}" if line else ""
    return f"{_NARROW}{name}{location}{_CLOSE}"


def widen(text: str) -> str:
    """Return the text with each mark of an unknown value standing for any number of shell words."""
    return text.replace(_NARROW, _WIDE)


def narrow(text: str) -> str:
    """Return the text with each mark of an unknown value standing for exactly one shell word."""
    return text.replace(_WIDE, _NARROW)


def is_wide(text: str) -> bool:
    """Return whether the text has an unknown value that may expand to no shell word, or to several."""
    return _WIDE in text


def first_unknown(text: str) -> str | None:
    """Return the variable name of the first unknown value in the text, or None if all of it is known."""
    return found[1] if (found := _MARK.search(text)) else None


def known_part(text: str) -> str:
    """Return the text without the marks of its unknown values."""
    return _MARK.sub("", text)


def hide_if_secret(name: str, value: str) -> str:
    """Return a variable's value, or the mark of an unknown value if its name suggests a secret.

    The star before the mark shows that the value is not empty. A short number is kept, because names such as
    LONG_PREFILL_TOKEN_THRESHOLD look like those of secrets.
    """
    is_harmless = re.fullmatch(r"\d{0,6}|[Tt]rue|[Ff]alse", value) or value.lstrip().startswith("--")
    return f"*{unknown(name)}" if may_be_secret(name) and not (is_harmless or first_unknown(value)) else value


def require_known(text: str, subject: str, advice: str = "") -> str:
    """Return the text, or raise UnknownValue if it contains an unknown value.

    `subject` names the text in the error. `advice` tells the user how to give a value that has no variable.
    """
    if not (mark := _MARK.search(text)):
        return text
    name, line = mark[1], mark[2]
    if name == TEMPLATE:
        raise UnknownValue(f"{subject} is a template. {RENDER_ADVICE}")
    if name == COMPUTED:
        fix = advice or "Assign it to a variable, and give that with --set NAME=VALUE."
        where = f" on line {line} of the script" if line else ""
        raise UnknownValue(
            f"{subject} comes from a command or an expansion{where} that kvconform does not evaluate. {fix}"
        )
    if may_be_secret(name):
        raise UnknownValue(
            f"{subject} depends on ${name}, which is named like a secret, and kvconform reads no secrets. "
            "Give a copy of the file that does not use this variable."
        )
    reason = (
        f"whose value is only known by running line {line} of the script"
        if line
        else "whose value is not in the file"
    )
    raise UnknownValue(
        f"{subject} depends on ${name}, {reason}. Give it with --set {name}=VALUE, "
        f"or with --set {name}= if it is empty.",
        name,
    )


@dataclass
class ReadingBudget:
    """A `ReadingBudget` limits the work of reading a file, which loops and variables can make huge."""

    steps: int = limits.SCRIPT_STEPS
    characters: int = limits.SCRIPT_EXPANSION

    def spend(self, characters: int = 0, steps: int = 1) -> None:
        """Charge work to the budget, and raise ReadingBudgetExceeded if the budget is used up."""
        self.steps -= steps
        self.characters -= characters
        if self.steps < 0 or self.characters < 0:
            raise ReadingBudgetExceeded(
                f"expanding the file's loops and variables takes over {limits.SCRIPT_STEPS:,} steps or "
                f"{limits.SCRIPT_EXPANSION:,} characters, which is the limit."
            )

    def charge_for(self, text: str) -> str:
        """Charge a variable's value to the budget each time that it is substituted, and return the value."""
        self.spend(len(text), steps=0)
        return text


class ReadingBudgetExceeded(InputError):
    """`ReadingBudgetExceeded` is raised when a deployment file takes too much work to read."""


@dataclass(frozen=True)
class ExternalVariables:
    """`ExternalVariables` are the values that the user gives for variables that a file does not define.

    kvconform's own environment is never consulted.
    """

    given: Mapping[str, str]
    assumed_unset: dict[str, None] = field(default_factory=dict)
    """The variables that were assumed to be unset, in the order in which the file used them."""
    budget: ReadingBudget = field(default_factory=ReadingBudget)

    def value(self, name: str, line: int | None = None) -> str:
        """Return the value that the user gave for a variable, or else the mark of an unknown value."""
        return self.given.get(name, unknown(name, line))

    def if_set(self, name: str) -> str | None:
        """Return the value that the user gave for a variable, or None after recording it as assumed unset.

        Use this where the file allows for an unset variable, as in ${NAME:-default}.
        """
        if name not in self.given:
            self.assumed_unset[name] = None
        return self.given.get(name)


def expands_to_word(value: str | None, operator: str) -> bool:
    """Return whether ${NAME:-word}, or a similar form of shells and compose, expands to its `word`."""
    is_absent = value is None or (not value and operator.startswith(":"))
    return is_absent != operator.endswith("+")
