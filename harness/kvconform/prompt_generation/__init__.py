"""Text that has exactly the lengths and the sharing of a trace."""
