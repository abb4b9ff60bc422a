"""Faults for real vLLM, each a scheduler that first breaks one thing. Imported inside vLLM's environment."""

import os

from kvconform_weightless.scheduler import LoggingScheduler


class DropsABlock(LoggingScheduler):
    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        coordinator, size = self.kv_cache_manager.coordinator, self.cache_config.block_size
        find = coordinator.find_longest_cache_hit

        def one_block_less(hashes, longest, *rest, **more):
            return find(hashes, max(find(hashes, longest, *rest, **more)[1] - size, 0), *rest, **more)

        coordinator.find_longest_cache_hit = one_block_less


class FindsAnotherPrefix(LoggingScheduler):
    """In groups of one kind, a hit ends with the block that an earlier, different hit ended with."""

    def __init__(self, *args, **kwargs):
        from kvconform_weightless.report import describe_group

        super().__init__(*args, **kwargs)
        kinds = [describe_group(group)["kind"] for group in self.kv_cache_config.kv_cache_groups]
        group, coordinator = kinds.index(os.environ["FAULTY_KIND"]), self.kv_cache_manager.coordinator
        find, earlier = coordinator.find_longest_cache_hit, []

        def with_a_stale_block(*args, **kwargs):
            found = find(*args, **kwargs)
            if blocks := found[0][group]:
                earlier.append(blocks[-1])
                blocks[-1] = earlier[0]
            return found

        coordinator.find_longest_cache_hit = with_a_stale_block


class NeverResets(LoggingScheduler):
    def reset_prefix_cache(self, *args, **kwargs):
        return True


class CorruptsKv(LoggingScheduler):
    def __init__(self, *args, **kwargs):
        from kvconform_weightless.kv import KvTransfer

        super().__init__(*args, **kwargs)
        compute = KvTransfer._compute

        # Between computing and storing. The worker shares this process.
        def compute_and_flip(transfer, step):
            compute(transfer, step)
            for work in step:
                if work.is_first:
                    next(iter(transfer.tensors.values()))[work.sequence.tables[0][0]] *= -1

        KvTransfer._compute = compute_and_flip
