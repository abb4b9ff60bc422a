"""Readers for the user's deployment files, such as scripts and manifests. Nothing in a file is run."""
