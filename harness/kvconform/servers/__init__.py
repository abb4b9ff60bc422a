"""Installing, starting and calling a server. Nothing here knows of cases."""
