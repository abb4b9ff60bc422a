"""This package calls a running server over HTTP, and parses its Prometheus metrics."""
