"""The reader for the output of `docker inspect`."""

from collections.abc import Iterator
from dataclasses import replace

from kvconform.deployments.files.commands import parse_mounts
from kvconform.deployments.files.processes import (
    DeclaredProcess,
    VisibleFiles,
    list_at,
    mapping_at,
    mappings_at,
    text,
)
from kvconform.deployments.files.unknowns import first_unknown, hide_if_secret
from kvconform.support.documents import Document


def is_inspect_output(document: Document) -> bool:
    """Return whether a document is one container in the output of `docker inspect`."""
    return isinstance(document.get("Config"), dict) and "Args" in document


def inspected_processes(containers: list[Document], visible_files: VisibleFiles) -> Iterator[DeclaredProcess]:
    """Yield the process of each container in the output of `docker inspect`."""
    for number, container in enumerate(containers):
        config = mapping_at(container, "Config")
        pairs = (text(entry).partition("=") for entry in list_at(config, "Env"))
        env = {name: hide_if_secret(name, value) for name, _, value in pairs}
        secrets = ", ".join(name for name, value in env.items() if first_unknown(value))
        warning = (
            "The cases read the deployment file on every run, and it seems to hold secrets. "
            f"Before you commit it, delete the value of {secrets}."
        )
        volumes = [
            f"{mount.get('Source')}:{mount.get('Destination')}" for mount in mappings_at(container, "Mounts")
        ]
        service = mapping_at(config, "Labels").get("com.docker.compose.service")
        yield DeclaredProcess(
            name=text(service or container.get("Name")).lstrip("/"),
            words=(text(container.get("Path")), *map(text, list_at(container, "Args"))),
            env=env,
            visible_files=replace(visible_files, mounts=parse_mounts(volumes, visible_files.folder)),
            image=text(config.get("Image")) or None,
            assumed=(warning,) if secrets else (),
            origin=str(number),
            is_dormant=mapping_at(container, "State").get("Running") is False,
        )
