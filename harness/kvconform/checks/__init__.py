"""The conformance checks. Each is a pytest test function that checks one rule."""
