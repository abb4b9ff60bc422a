"""The engine under test: choosing it, starting or reaching it, and sending it requests."""
