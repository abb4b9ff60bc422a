"""What a run found, and what changed between two runs."""
