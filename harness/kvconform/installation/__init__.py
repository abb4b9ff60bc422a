"""This package installs vLLM and LMCache, with one cached virtual environment for each build."""
