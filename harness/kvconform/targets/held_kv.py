"""The small KV that a weightless worker holds for a tier to copy."""

from kvconform.cases.deployment import Deployment
from kvconform.models.shape import is_simple, text_model

_STAND_IN_LAYERS = 2
_BYTES_OF_A_KEY_AND_A_VALUE = 4


def head_size(deployment: Deployment) -> int:
    """vLLM rounds an offloaded block up to 4,096 bytes, which a block of 16 tokens then fills."""
    return 32 if deployment.offload else 8


def held_bytes_per_token(deployment: Deployment) -> int:
    config = deployment.profile.config
    layers: int = _STAND_IN_LAYERS if is_simple(config) else text_model(config)["num_hidden_layers"]
    return layers * head_size(deployment) * _BYTES_OF_A_KEY_AND_A_VALUE
