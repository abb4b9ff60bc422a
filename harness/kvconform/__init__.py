"""A pytest conformance suite for LLM prefix caching.

The names in `__all__` are the public API. Every submodule is private.

PYTEST_DONT_REWRITE
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from kvconform.errors import InputError, InputWarning
    from kvconform.estimates.estimate import Estimate, estimate
    from kvconform.prompt_generation.text import generate_prompts
    from kvconform.tokenization.sources import load_trace
    from kvconform.traces.synthesis import synthesize
    from kvconform.traces.trace import Trace

__all__ = [
    "Estimate",
    "InputError",
    "InputWarning",
    "Trace",
    "estimate",
    "generate_prompts",
    "load_trace",
    "synthesize",
]

_MODULES = {
    "Estimate": "estimates.estimate",
    "InputError": "errors",
    "InputWarning": "errors",
    "Trace": "traces.trace",
    "estimate": "estimates.estimate",
    "generate_prompts": "prompt_generation.text",
    "load_trace": "tokenization.sources",
    "synthesize": "traces.synthesis",
}

if not TYPE_CHECKING:
    # The API is imported lazily, because every pytest run imports this package to load `plugin.bootstrap`.
    def __getattr__(name: str) -> Any:
        if name not in _MODULES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(importlib.import_module(f"{__name__}.{_MODULES[name]}"), name)
