"""The pytest plugin. `pytest_plugins = ["kvconform.plugin"]` turns it on.

It imports nothing, because every pytest run in this environment loads `bootstrap` from here.

PYTEST_DONT_REWRITE
"""

pytest_plugins = ["kvconform.plugin.startup"]
