"""Readers for the API calls that gateways, tracers and servers log.

An envelope is a logged object that wraps a request, usually with its response and metadata. Errors here never
quote a value from a request.
"""
