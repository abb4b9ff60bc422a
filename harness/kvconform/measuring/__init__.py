"""Runs a case on an engine, checks the invariants on the results, and builds the case's run record."""
