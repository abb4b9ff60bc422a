"""Writing and auditing prompt datasets for benchmark tools."""
