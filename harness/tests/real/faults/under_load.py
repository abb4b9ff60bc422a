"""Schedulers that inject faults for the checks under load. They are imported inside vLLM's environment."""

import time

from kvconform_weightless.burst_scheduler import WeightlessScheduler
from kvconform_weightless.simulation import loop, step_times

CONCURRENT_REQUESTS = 3


class CrashesUnderConcurrency(WeightlessScheduler):
    def schedule(self, *args, **kwargs):
        if len(self.running) >= CONCURRENT_REQUESTS:
            self.kv_cache_manager.block_pool.get_new_blocks(10**9)  # vLLM's own code refuses this
        return super().schedule(*args, **kwargs)


class HangsUnderConcurrency(WeightlessScheduler):
    def schedule(self, *args, **kwargs):
        time.sleep(999 * (len(self.running) >= CONCURRENT_REQUESTS))
        return super().schedule(*args, **kwargs)


class _Patched(WeightlessScheduler):
    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self.patch(self.kv_cache_manager)


class NeverResumes(_Patched):
    def patch(self, manager):
        allocate = manager.allocate_slots
        manager.allocate_slots = lambda request, *args, **kwargs: (
            None if request.num_preemptions else allocate(request, *args, **kwargs)
        )


class KeepsOneBlock(_Patched):
    def patch(self, manager):
        self.kept = manager.block_pool.get_new_blocks(1)


class FindsNothing(_Patched):
    def patch(self, manager):
        manager.block_pool.get_cached_block = lambda *_, **__: None


class DiesAfterItsFirstHit(_Patched):
    def patch(self, manager):
        find = manager.get_computed_blocks

        def find_once(*args, **kwargs):
            found = find(*args, **kwargs)
            if found[1]:
                manager.block_pool.get_cached_block = lambda *_, **__: None
            return found

        manager.get_computed_blocks = find_once


class StepsOnePercentSlower(WeightlessScheduler):
    """Imitates slightly slower kernels, which is a harmless change."""

    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        loop.step_cost = lambda *step: tuple(1.01 * seconds for seconds in step_times.step_cost(*step))


class DropsHalfOfEachPrompt(WeightlessScheduler):
    def add_request(self, request):
        half = request.num_prompt_tokens // 2
        del request.prompt_token_ids[half:], request._all_token_ids[half:]
        del request.block_hashes[half // self.cache_config.block_size :]
        request.num_prompt_tokens = half
        super().add_request(request)


class ClaimsOneBlockMore(_Patched):
    def patch(self, manager):
        find, size = manager.coordinator.find_longest_cache_hit, self.cache_config.block_size

        def one_block_more(hashes, longest, *rest, **more):
            blocks, tokens, *others = find(hashes, longest, *rest, **more)
            if not 0 < tokens <= longest - size:
                return blocks, tokens, *others
            return ([*blocks[0], blocks[0][0]],), tokens + size, *others

        manager.coordinator.find_longest_cache_hit = one_block_more


class KeepsHashesOfEvictedBlocks(_Patched):
    """Hits blocks that were evicted. All token counts look right, so only the shadow KV can detect it."""

    def patch(self, manager):
        pool, seen = manager.block_pool, {}
        look_up = pool.get_cached_block

        def or_a_stale_one(key, *args, **kwargs):
            if found := look_up(key, *args, **kwargs):
                seen[key] = found
            return found or seen.get(key)

        pool.get_cached_block = or_a_stale_one


class CountsPreemptedAgain(WeightlessScheduler):
    def make_stats(self, *args, **kwargs):
        if stats := super().make_stats(*args, **kwargs):
            stats.prefix_cache_stats.queries += stats.prefix_cache_stats.preempted_queries
        return stats


class ReportsNoHit(WeightlessScheduler):
    def update_from_output(self, *args, **kwargs):
        messages = super().update_from_output(*args, **kwargs)
        for output in (output for message in messages.values() for output in message.outputs):
            if output.prefill_stats:
                output.prefill_stats.num_cached_tokens = 0
        return messages


class NeverUnlocks(_Patched):
    def patch(self, manager):
        self.connector.connector_scheduler.manager.complete_load = lambda *_, **__: None


class FetchesOtherChunks(_Patched):
    def patch(self, manager):
        if not self.connector:  # The server for behaviour probes has no KV connector.
            return
        tier = self.connector.connector_scheduler.manager
        prepare = tier.prepare_load
        tier.prepare_load = lambda keys, *args, **kwargs: prepare(list(keys)[::-1], *args, **kwargs)


class CountsBackwards(WeightlessScheduler):
    def make_stats(self, *args, **kwargs):
        stats = super().make_stats(*args, **kwargs)
        stats.connector_prefix_cache_stats.hits *= -1
        return stats


class CountsExternalAsLocal(WeightlessScheduler):
    def make_stats(self, *args, **kwargs):
        stats = super().make_stats(*args, **kwargs)
        if stats and (external := stats.connector_prefix_cache_stats):
            stats.prefix_cache_stats.hits += external.hits
            external.queries -= external.hits
            external.hits = 0
        return stats


class EvictsInEveryStep(WeightlessScheduler):
    """Borrows a block in each step, as a release might for scratch space."""

    def schedule(self, *args, **kwargs):
        pool = self.kv_cache_manager.block_pool
        if pool.get_num_free_blocks():
            blocks = pool.get_new_blocks(1)
            blocks[0].ref_cnt = 0
            pool.free_block_queue.append_n(blocks)
        return super().schedule(*args, **kwargs)


class TouchesABlockInEveryStep(WeightlessScheduler):
    """Gives the cached block that would be evicted next a second chance, in each step."""

    def schedule(self, *args, **kwargs):
        queue = self.kv_cache_manager.block_pool.free_block_queue
        if queue.num_free_blocks and queue.fake_free_list_head.next_free_block.block_hash:
            queue.append_n(queue.popleft_n(1))
        return super().schedule(*args, **kwargs)


class CountsItsDecodeSteps(WeightlessScheduler):
    """Keeps its own count of each request's output tokens, and relies on it."""

    def _update_request_with_output(self, request, tokens, *args, **kwargs):
        assert request.num_output_tokens == vars(request).get("counted", 0)
        request.counted = request.num_output_tokens + len(tokens)
        return super()._update_request_with_output(request, tokens, *args, **kwargs)


class DropsStoredEvents(_Patched):
    def patch(self, manager):
        take = manager.take_events
        manager.take_events = lambda: [event for event in take() if type(event).__name__ != "BlockStored"]


class GivesAllFilesOneName(_Patched):
    def patch(self, manager):
        (tier,) = self.connector.connector_scheduler.manager.secondary_tiers

        tier.file_mapper.get_file_name = lambda key: "one file"
