"""The ways in which kvconform says no. Each carries a message that is complete without a traceback."""

import warnings


class InputError(ValueError):
    """A file, flag or argument is wrong. The message names the place and the cause."""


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


class CheckFailure(AssertionError):
    """A conformance rule does not hold."""


class SetupFailure(RuntimeError):
    """A server of ours is not what it was started to be. That fails a check, and no deviation excuses it."""


class Unsupported(RuntimeError):
    """The user's server cannot support a check. The message gives the reason and the fix."""


class Inconclusive(RuntimeError):
    """Hits differ, and something other than the engine may be the cause. The message gives the fix."""
