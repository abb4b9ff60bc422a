"""`kvconform init`, which writes a first folder of cases from the user's deployment file and request log."""
