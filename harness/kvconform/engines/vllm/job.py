"""The description of an engine that is ready to be forked."""

from dataclasses import dataclass
from pathlib import Path

from kvconform.connectors.base import Connector
from kvconform.deployments.deployment import Deployment
from kvconform.weightless.protocol import Hook


@dataclass(frozen=True)
class Launch:
    """A deployment, with the folder, the command line and the KV connector that its engine gets."""

    deployment: Deployment
    folder: Path
    connector: Connector | None
    arguments: list[str]
    variables: dict[str, str]
    hooks: tuple[Hook, ...] = ()
    """The hooks that were tried before the engine started. Its worker reports all the others."""
