"""This package chooses the engine under test, starts it or connects to it, and sends it requests."""
