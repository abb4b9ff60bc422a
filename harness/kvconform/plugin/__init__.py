"""The pytest plugin. `pytest_plugins = ["kvconform.plugin"]` turns it on.

This module imports nothing, because every pytest run in this environment loads `bootstrap` from this package.

PYTEST_DONT_REWRITE
"""

pytest_plugins = ["kvconform.plugin.startup"]
