"""KV events: what a router hears of the cache."""
