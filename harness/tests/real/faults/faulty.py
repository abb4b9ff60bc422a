"""Schedulers that each inject one fault into real vLLM. They are imported inside vLLM's environment."""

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
    """Ends each hit with the last block of the first hit, in the KV cache group of kind $FAULTY_KIND."""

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
    """Slows prefill as a busy machine would, so that LMCache can evict between the stores of one prompt."""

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
        block_ids = StagingTensors.staged_block_ids
        # The server is asked to fetch a chunk's blocks in another order than it stored them in.
        StagingTensors.staged_block_ids = lambda *args: block_ids(*args)[:: -1 if _is_fetching() else 1]


def _is_fetching():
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
    """Opens a port on every interface. Use it only in an isolated network namespace."""

    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self.open_port = socket.socket()
        self.open_port.bind(("0.0.0.0", 0))
        # The C method imitates a native library, which kvconform can only detect by listing open ports.
        socket.SocketType.listen(self.open_port)
