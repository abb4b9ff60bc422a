"""Schedulers that inject faults for the boundary sweep. They are imported inside vLLM's environment."""

from kvconform_weightless.burst_scheduler import WeightlessScheduler
from kvconform_weightless.report import describe_group

BLOCK = 64


def extends_whole_blocks(request):
    """Return whether this is the sweep's extension of whole blocks, with two speculative tokens."""
    return request.num_prompt_tokens % BLOCK == 4


class _LimitsTheGpu(WeightlessScheduler):
    """Lets a request hit at most `limit(request, its true hit)` tokens in the GPU's cache."""

    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        manager = self.kv_cache_manager
        look_up, find = manager.get_computed_blocks, manager.coordinator.find_longest_cache_hit

        def note_the_request(request, *args, **kwargs):
            self.looked_up = request
            return look_up(request, *args, **kwargs)

        def find_less(hashes, longest, *args, **kwargs):
            limit = self.limit(self.looked_up, find(hashes, longest, *args, **kwargs)[1])
            return find(hashes, max(limit, 0), *args, **kwargs)

        manager.get_computed_blocks, manager.coordinator.find_longest_cache_hit = note_the_request, find_less


class MissesWholeBlocks(_LimitsTheGpu):
    def limit(self, request, hit):
        return hit if request.num_prompt_tokens % self.cache_config.block_size else 0


class MissesBeyondOnePrefillChunk(_LimitsTheGpu):
    def limit(self, request, hit):
        return hit if hit <= self.max_num_scheduled_tokens else 0


class LosesTwoBlocksAtOneLength(_LimitsTheGpu):
    def limit(self, request, hit):
        return hit - 2 * BLOCK if extends_whole_blocks(request) else hit


class MissesWhileOthersRun(_LimitsTheGpu):
    def limit(self, request, hit):
        return 0 if len(self.running) > 1 else hit


class _LimitsTheConnector(WeightlessScheduler):
    """Lets the KV connector supply `limit(request, what it found)` tokens."""

    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        look_up = self.connector.get_num_new_matched_tokens

        def find_less(request, *args, **kwargs):
            found, is_async = look_up(request, *args, **kwargs)
            found = found and max(self.limit(request, found), 0)
            return found, bool(is_async and found)

        self.connector.get_num_new_matched_tokens = find_less


class FetchesNothingForWholeBlocks(_LimitsTheConnector):
    def limit(self, request, found):
        return found if request.num_prompt_tokens % BLOCK else 0


class FetchesTwoBlocksLessAtOneLength(_LimitsTheConnector):
    def limit(self, request, found):
        return found - 2 * BLOCK if extends_whole_blocks(request) else found


class FetchesNothingWhileOthersRun(_LimitsTheConnector):
    def limit(self, request, found):
        return 0 if self.running else found


class NeverAdmitsTheLongest(WeightlessScheduler):
    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        allocate = self.kv_cache_manager.allocate_slots
        self.kv_cache_manager.allocate_slots = lambda request, *args, **kwargs: (
            None
            if request.num_prompt_tokens == self.max_model_len - 1
            else allocate(request, *args, **kwargs)
        )


class SkipsTheCopyOfAPartialBlock(WeightlessScheduler):
    def schedule(self, *args, **kwargs):
        step = super().schedule(*args, **kwargs)
        step.kv_cache_block_copies = None
        return step


class HitsAStaleDraftBlock(WeightlessScheduler):
    """Ends each hit with the last block of the first hit, in the draft model's group alone."""

    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        groups = [describe_group(group) for group in self.kv_cache_config.kv_cache_groups]
        draft = min(range(len(groups)), key=lambda number: groups[number].layers)
        find, earlier = self.kv_cache_manager.coordinator.find_longest_cache_hit, []

        def with_a_stale_block(*args, **kwargs):
            found = find(*args, **kwargs)
            if (blocks := found[0][draft]) and not blocks[-1].is_null:
                earlier.append(blocks[-1])
                blocks[-1] = earlier[0]
            return found

        self.kv_cache_manager.coordinator.find_longest_cache_hit = with_a_stale_block


class FreesPreemptedBlocksLate(WeightlessScheduler):
    def _request_blocks_can_be_freed(self, request):
        # The loop that chooses victims asks first, and is told yes. The free itself is then deferred.
        return request in self.running or super()._request_blocks_can_be_freed(request)


class AnnouncesRemovalsEarly(WeightlessScheduler):
    def __init__(self, *args, **kwargs):
        from vllm.distributed.kv_events import BlockRemoved, BlockStored

        super().__init__(*args, **kwargs)
        take = self.kv_cache_manager.take_events

        def with_removals():
            events = take()
            stored = [event for event in events if isinstance(event, BlockStored)]
            return events + [BlockRemoved(one.block_hashes, one.medium, one.group_idx) for one in stored]

        self.kv_cache_manager.take_events = with_removals


class QueriesTheTierForLocalHits(WeightlessScheduler):
    def make_stats(self, *args, **kwargs):
        stats = super().make_stats(*args, **kwargs)
        if stats and stats.connector_prefix_cache_stats:
            stats.connector_prefix_cache_stats.queries += stats.prefix_cache_stats.hits
        return stats
