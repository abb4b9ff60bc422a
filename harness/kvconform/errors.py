"""kvconform's errors and warnings. Each carries a message that is complete without a traceback."""

import warnings
from collections.abc import Iterable


class InputError(ValueError):
    """A file, flag or argument is wrong. The message names the place and the cause."""


class EmptySelection(InputError):
    """A run had no check to run, usually because -k or -m selected none."""


class WriteError(InputError):
    """An output file cannot be written, so any earlier version of that file is left as it was."""

    def __init__(self, cause: str, outcome: str = "Nothing was changed.") -> None:
        super().__init__(f"{cause}. {outcome}")
        self.cause = cause


class InputWarning(UserWarning):
    """The input was usable, but something in it was dropped or adjusted."""


def warn(message: str) -> None:
    warnings.warn(message, InputWarning, stacklevel=2)


class UnavailableError(InputError):
    """A file that must be downloaded, such as a public trace, is not available on this machine."""


class EngineError(RuntimeError):
    """An engine could not be installed or started, or it stopped answering.

    Only the message's first line is stored. Addresses, paths and the server's output belong on later lines.
    """


class HarnessFailure(EngineError):
    """kvconform's code is incompatible with this engine release, which may itself be correct."""

    def __init__(self, cause: str) -> None:
        super().__init__(f"kvconform does not support this release yet: {cause}")


class ReleaseFailure(EngineError):
    """The engine itself rejected its serve flags, or crashed while running with them."""


class UnknownFlag(ReleaseFailure):
    """The engine release does not know one of the serve flags that it was given."""


class CheckFailure(AssertionError):
    """A conformance rule does not hold.

    `kinds` names the distinct ways in which it fails, by which a gate tells a new failure from an old one.
    """

    def __init__(self, message: str, kinds: Iterable[str] = ()) -> None:
        super().__init__(message)
        self.kinds = tuple(sorted(kinds))


class SetupFailure(RuntimeError):
    """A check's precondition does not hold, such as a server having the settings it was started with.

    The check fails, and a known deviation cannot excuse the failure.
    """


class Unsupported(RuntimeError):
    """A check cannot run on the user's server. The message gives the reason and the fix."""


class BeyondLimit(Unsupported):
    """A check cannot run because of a limit of kvconform or of the case, not of the server."""


class NoEstimate(InputError):
    """kvconform has no rules for estimating this cache's hits. The hits can still be observed."""

    def __init__(self, reason: str) -> None:
        super().__init__(f"there is no estimate, because {reason}")


class Inconclusive(RuntimeError):
    """Hits differ, but something other than the engine may be the cause. The message gives the fix."""
