"""This package starts, supervises and stops engine processes. It knows nothing about cases."""
