"""Case files, and the folders that they materialize to."""
