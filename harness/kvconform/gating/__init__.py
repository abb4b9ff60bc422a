"""The upgrade gate: running an old and a new side, finding the cause of a loss, and bisecting releases."""
