"""Faults for real vLLM, each a scheduler that first breaks one thing. Imported inside vLLM's environment."""

import os
import socket
import time
import traceback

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
        kinds = [describe_group(group).kind for group in self.kv_cache_config.kv_cache_groups]
        group, coordinator = kinds.index(os.environ["FAULTY_KIND"]), self.kv_cache_manager.coordinator
        find, earlier = coordinator.find_longest_cache_hit, []

        def with_a_stale_block(*args, **kwargs):
            found = find(*args, **kwargs)
            if blocks := found[0][group]:
                earlier.append(blocks[-1])
                blocks[-1] = earlier[0]
            return found

        coordinator.find_longest_cache_hit = with_a_stale_block


class PrefillsSlowly(LoggingScheduler):
    """As on a busy machine. LMCache's turn to evict then comes between the stores of one prompt."""

    def schedule(self, *args, **kwargs):
        step = super().schedule(*args, **kwargs)
        time.sleep(step.total_num_scheduled_tokens / 500)
        return step


class NeverResets(LoggingScheduler):
    def reset_prefix_cache(self, *args, **kwargs):
        return True


class CorruptsKv(LoggingScheduler):
    def __init__(self, *args, **kwargs):
        from kvconform_weightless.transfers.staging import StagingTensors

        super().__init__(*args, **kwargs)
        numbered = StagingTensors.staged_block_ids
        # The server is told to load a chunk's blocks in another order than it stored them in.
        StagingTensors.staged_block_ids = lambda *args: numbered(*args)[:: -1 if _is_loading() else 1]


def _is_loading():
    return any(frame.name == "start_load_kv" for frame in traceback.extract_stack())


class HidesEvictions(LoggingScheduler):
    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        take = self.kv_cache_manager.take_events
        self.kv_cache_manager.take_events = lambda: [e for e in take() if type(e).__name__ != "BlockRemoved"]


class NamesOtherParents(LoggingScheduler):
    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        take = self.kv_cache_manager.take_events

        def with_other_parents():
            events = take()
            for event in events:
                if getattr(event, "parent_block_hash", None):
                    event.parent_block_hash ^= 1
            return events

        self.kv_cache_manager.take_events = with_other_parents


class KeepsItsTier(LoggingScheduler):
    def reset_connector_cache(self):
        return True


class ListensEverywhere(LoggingScheduler):
    """Only for a network namespace of its own."""

    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self.door = socket.socket()
        self.door.bind(("0.0.0.0", 0))
        # The C type's method stands for a native library, which only the list of open ports can find.
        socket.SocketType.listen(self.door)
