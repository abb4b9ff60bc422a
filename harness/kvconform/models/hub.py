"""Explains in plain words why a download from the Hugging Face Hub failed, and how to fix that."""

from collections.abc import Iterator
from dataclasses import dataclass

# These are matched by name, because releases of huggingface_hub use different HTTP libraries.
_NETWORK_ERRORS = {"ConnectionError", "TimeoutError", "Timeout", "TransportError"}


class NoTokenizerFiles(Exception):
    """A repository on the Hub exists, but has no tokenizer files."""


@dataclass(frozen=True)
class HubFailure:
    """The explanation of a failed download. It quotes no URL, token or text from the server."""

    reason: str
    """A clause that can follow "because"."""
    fix: str
    """A whole sentence that says what to do."""


def explain_hub_error(error: BaseException) -> HubFailure:
    """Return the reason and the fix for an error that huggingface_hub raised."""
    # The library often wraps the real cause in an error that only says that its cache lacks the file.
    chain = list(_with_causes(error))
    class_names = {kind.__name__ for cause in chain for kind in type(cause).__mro__}
    statuses = (getattr(getattr(cause, "response", None), "status_code", None) for cause in chain)
    status = next(filter(None, statuses), None)

    if isinstance(error, NoTokenizerFiles):
        return HubFailure("it has no tokenizer files", "Name a model that has them, such as its base model.")
    if "HFValidationError" in class_names:
        return HubFailure("that is not a valid model name", "Write the name as OWNER/MODEL.")
    if "OfflineModeIsEnabled" in class_names:
        return HubFailure(
            "offline mode is on and the local Hugging Face cache does not have it",
            "Unset HF_HUB_OFFLINE and TRANSFORMERS_OFFLINE to allow the download.",
        )
    if "GatedRepoError" in class_names:
        return HubFailure(
            "the model is gated and you have no access to it",
            "Request access on the model's page, and put that account's token in HF_TOKEN.",
        )
    if "RemoteEntryNotFoundError" in class_names:
        return HubFailure("the model does not have that file", "Check the model's name.")
    # Without a token, the Hub answers 401 for a missing model as well as for a private one.
    if "RepositoryNotFoundError" in class_names or status == 404:
        return HubFailure(
            f"the model was not found (HTTP {status or 404})",
            "Check its name. If it is private, put a token that can read it in HF_TOKEN.",
        )
    if status in (401, 403):
        return HubFailure(
            f"access was denied (HTTP {status})",
            "Check the model's name, and put a token that can read it in HF_TOKEN. "
            "If you use a mirror (HF_ENDPOINT) or a proxy, check that it allows this model.",
        )
    if status:
        return HubFailure(f"the Hub answered with HTTP {status}", "Try again later.")
    if class_names & _NETWORK_ERRORS:
        return HubFailure(
            "the Hub cannot be reached",
            "Check the network connection, and HTTPS_PROXY or HF_ENDPOINT if you set them.",
        )
    cause = getattr(chain[-1], "strerror", None) or type(chain[-1]).__name__
    return HubFailure(
        f"the download failed ({cause})",
        "Check the network connection, and that the Hugging Face cache (HF_HOME) can be written.",
    )


def _with_causes(error: BaseException | None) -> Iterator[BaseException]:
    while error:
        yield error
        error = error.__cause__
