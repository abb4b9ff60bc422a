"""KV that leaves the engine. Each connector is the release's own, and only its copies are ours."""
