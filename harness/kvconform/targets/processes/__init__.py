"""Environments, and server processes that cannot outlive us."""
