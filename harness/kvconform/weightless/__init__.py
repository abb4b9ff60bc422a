"""A vLLM platform with no model. It runs inside vLLM's environment, and imports nothing from kvconform."""


def register() -> str:
    return f"{__name__}.platform.WeightlessPlatform"
