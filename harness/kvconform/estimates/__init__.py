"""Expected hits, from the trace alone."""
