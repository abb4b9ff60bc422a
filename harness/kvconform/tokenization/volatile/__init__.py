"""Finds the volatile parts of prompts, such as timestamps, that keep a prefix from matching."""
