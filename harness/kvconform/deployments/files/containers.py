"""The containers in what `docker inspect` prints."""

from collections.abc import Iterator
from dataclasses import replace

from kvconform.deployments.files.commands import mounts_in
from kvconform.deployments.files.processes import (
    DeclaredProcess,
    VisibleFiles,
    list_at,
    mapping_at,
    mappings_at,
    text,
)
from kvconform.deployments.files.unknowns import unknown_in, unless_secret
from kvconform.support.documents import Document


def is_inspected(document: Document) -> bool:
    return isinstance(document.get("Config"), dict) and "Args" in document


def inspected_processes(containers: list[Document], disk: VisibleFiles) -> Iterator[DeclaredProcess]:
    for number, container in enumerate(containers):
        config = mapping_at(container, "Config")
        pairs = (text(one).partition("=") for one in list_at(config, "Env"))
        env = {name: unless_secret(name, value) for name, _, value in pairs}
        secrets = ", ".join(name for name, value in env.items() if unknown_in(value))
        warning = (
            f"The cases read this file on every run. Before you commit it, delete the value of {secrets}."
        )
        volumes = [
            f"{one.get('Source')}:{one.get('Destination')}" for one in mappings_at(container, "Mounts")
        ]
        service = mapping_at(config, "Labels").get("com.docker.compose.service")
        yield DeclaredProcess(
            name=text(service or container.get("Name")).lstrip("/"),
            words=(text(container.get("Path")), *map(text, list_at(container, "Args"))),
            env=env,
            disk=replace(disk, mounts=mounts_in(volumes, disk.folder)),
            image=text(config.get("Image")) or None,
            assumed=(warning,) * bool(secrets),
            origin=str(number),
            is_dormant=mapping_at(container, "State").get("Running") is False,
        )
