"""Two releases in one command: running both sides, finding a cause, and bisecting."""
