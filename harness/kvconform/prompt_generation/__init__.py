"""Generating prompt text that has exactly the lengths and shared prefixes of a trace."""
