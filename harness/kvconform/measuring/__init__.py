"""From a case and an engine to observations, their invariants, and the case's part of the run record."""
