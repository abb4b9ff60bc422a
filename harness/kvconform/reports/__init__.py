"""Reports on a run or a comparison, for a terminal, a CI summary or a browser."""
