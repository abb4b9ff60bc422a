"""Reading case files, and writing their requests to case folders."""
