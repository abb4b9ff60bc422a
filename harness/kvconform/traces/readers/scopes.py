"""Assignment of requests to cache scopes, since only requests with the same weights and salt share KV."""

from collections.abc import Collection, Hashable

from msgspec import structs

from kvconform.traces.readers.entries import SHARED, CacheScope, Entry


class ScopeNumbering:
    """Numbers models, adapters and salts in order of appearance, so that later steps need no names."""

    def __init__(self, aliases: Collection[str]) -> None:
        """Treat `aliases` as names of one model. A request that names no model is for the first model."""
        self._models = dict.fromkeys(aliases, 0)
        self._weights: dict[Hashable, int] = {(0, None): 0}
        self._salts: dict[str | None, int] = {None: 0}
        self._used: set[int] = set()

    @property
    def model_count(self) -> int:
        """The number of distinct models and adapters seen so far."""
        return len(self._used)

    def assign_scope(self, entry: Entry) -> Entry:
        """Return the entry with its cache scope set, and with block ids that no other scope shares."""
        if entry.model and entry.model not in self._models:
            self._models[entry.model] = len(self._models)
        weights = (self._models[entry.model] if entry.model else 0, entry.adapter)
        scope = CacheScope(
            self._weights.setdefault(weights, len(self._weights)),
            self._salts.setdefault(entry.salt, len(self._salts)),
        )
        self._used.add(scope.weights)
        if scope == SHARED:
            return entry
        # Ids are chained, so marking the first id separates the whole path from other scopes.
        ids = entry.block_ids
        return structs.replace(entry, scope=scope, block_ids=[(scope, ids[0]), *ids[1:]] if ids else ids)
