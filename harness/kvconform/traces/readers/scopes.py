"""What divides a cache: the weights that a request is for, and its salt."""

from collections.abc import Collection, Hashable

from msgspec import structs

from kvconform.traces.readers.entries import SHARED, CacheScope, Entry


class ScopeNumbering:
    """Both are numbered in the order of the source, so that no name or salt goes any further."""

    def __init__(self, aliases: Collection[str]) -> None:
        """`aliases` are names of one model. A request that names none is for the first that is named."""
        self._models = dict.fromkeys(aliases, 0)
        self._weights: dict[Hashable, int] = {(0, None): 0}
        self._salts: dict[str | None, int] = {None: 0}
        self._used: set[int] = set()

    @property
    def models(self) -> int:
        return len(self._used)

    def scoped(self, entry: Entry) -> Entry:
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
        # Ids are chained, so marking the first keeps the whole path apart.
        ids = entry.block_ids
        return structs.replace(entry, scope=scope, block_ids=[(scope, ids[0]), *ids[1:]] if ids else ids)
