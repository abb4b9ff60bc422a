"""From a case and a target to evidence. `evidence.measure` is the way in."""
