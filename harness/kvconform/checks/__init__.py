"""The conformance checks: one rule to a function."""
