pytest_plugins = ["kvconform.plugin"]
