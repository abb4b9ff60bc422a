"""The ways in which kvconform says no. Each carries a message that is complete without a traceback."""

import warnings


class InputError(ValueError):
    """A file, flag or argument is wrong. The message names the place and the cause."""


class WriteError(InputError):
    """An output cannot be written, and so is left as it was."""

    def __init__(self, cause: str, outcome: str = "Nothing was changed.") -> None:
        super().__init__(f"{cause}. {outcome}")
        self.cause = cause


class InputWarning(UserWarning):
    """The input was usable, but something in it was dropped or adjusted."""


def warn(message: str) -> None:
    warnings.warn(message, InputWarning, stacklevel=2)


class UnavailableError(InputError):
    """A public trace is not on this machine, and downloading was not asked for."""


class EngineError(RuntimeError):
    """An engine could not be installed or started, or it stopped answering.

    Only the first line is stored. Addresses, paths and whatever a server said go after it.
    """


class HarnessFailure(EngineError):
    """kvconform's own code does not fit this release. That says nothing about the release."""

    def __init__(self, cause: str) -> None:
        super().__init__(f"kvconform does not support this release yet: {cause}")


class ReleaseFailure(EngineError):
    """The engine's own code refused its flags, or died on them."""


class UnknownFlag(ReleaseFailure):
    """It has no such flag."""


class CheckFailure(AssertionError):
    """A conformance rule does not hold."""


class SetupFailure(RuntimeError):
    """A server of ours is not what it was started to be. That fails a check, and no deviation excuses it."""


class Unsupported(RuntimeError):
    """The user's server cannot support a check. The message gives the reason and the fix."""


class BeyondLimit(Unsupported):
    """The check is past one of kvconform's own limits, through no fault of the server."""


class NoEstimate(InputError):
    """kvconform has no rules for this cache. What is observed does not depend on them."""

    def __init__(self, reason: str) -> None:
        super().__init__(f"there is no estimate, as {reason}")


class Inconclusive(RuntimeError):
    """Hits differ, and something other than the engine may be the cause. The message gives the fix."""
