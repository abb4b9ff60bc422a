"""A vLLM platform plugin that serves without model weights or a GPU, which makes a "weightless server".

This package runs inside vLLM's environment, and imports nothing from the rest of kvconform.
"""


def register() -> str:
    """Return the path of the platform class. vLLM calls this through its plugin entry point."""
    return f"{__name__}.platform.WeightlessPlatform"
