"""Creates and loads LoRA adapters for a weightless server, which reads only their config."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from kvconform.clients.http import HttpClient
from kvconform.support.documents import Document, json_text

# The rank is 1, which any --max-lora-rank allows.
_CONFIG = {"peft_type": "LORA", "r": 1, "lora_alpha": 1, "target_modules": ["q_proj"]}


def load_adapter(client: HttpClient, name: str, folder: Path) -> None:
    """Load the adapter in `folder` under `name`, creating the folder first if it does not exist."""
    if not folder.exists():
        folder.mkdir(parents=True)
        (folder / "adapter_config.json").write_text(json_text(_CONFIG | {"revision": folder.name}))
    _post(client, "/v1/load_lora_adapter", {"lora_name": name, "lora_path": str(folder)})


@contextmanager
def loaded_adapter(client: HttpClient, name: str, folder: Path) -> Iterator[None]:
    """Load an adapter for the duration of a `with` block."""
    load_adapter(client, name, folder)
    yield
    _post(client, "/v1/unload_lora_adapter", {"lora_name": name})


def _post(client: HttpClient, path: str, body: Document) -> None:
    if (response := client.call(path, body)).status != 200:
        raise client.status_error(path, response)
