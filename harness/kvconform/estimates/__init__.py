"""This package computes the hits that a cache should give, from the trace alone."""
