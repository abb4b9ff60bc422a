"""Adds a log line to vLLM's scheduler for each start and preemption of a request."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from vllm.logger import init_logger
from vllm.v1.core.sched.async_scheduler import AsyncScheduler
from vllm.v1.core.sched.scheduler import Scheduler

logger = init_logger("vllm.kvconform")  # vLLM prints only loggers named `vllm.*`.


@contextmanager
def ignore_logging_errors() -> Iterator[None]:
    """Turn an error in kvconform's logging into a warning, so that it cannot end the engine."""
    try:
        yield
    except Exception as error:
        logger.warning("kvconform cannot log this scheduler step: %s: %s", type(error).__name__, error)


class LoggingScheduler(Scheduler):
    """vLLM's scheduler, with a log line for each start and preemption. It changes no decision."""

    def __new__(cls, *args: Any, **kwargs: Any) -> "LoggingScheduler":
        # --scheduler-cls turns off vLLM's choice between its sync and async schedulers, so choose here.
        config = kwargs.get("vllm_config") or args[0]
        if config.scheduler_config.async_scheduling:
            return object.__new__(type(cls.__name__, (cls, AsyncScheduler), {}))
        return object.__new__(cls)

    def schedule(self, *args: Any, **kwargs: Any) -> Any:
        running = []
        with ignore_logging_errors():
            running = [(request, request.num_preemptions) for request in self.running]
        scheduler_output = super().schedule(*args, **kwargs)
        with ignore_logging_errors():
            self._log_changes(running, scheduler_output)
        return scheduler_output

    def _log_changes(self, running: list[tuple[Any, int]], scheduler_output: Any) -> None:
        for request, preemptions in running:
            if request.num_preemptions > preemptions:
                logger.info("Request %s preempted", request.request_id)
        computed = {
            request.req_id: request.num_computed_tokens for request in scheduler_output.scheduled_new_reqs
        }
        cached = scheduler_output.scheduled_cached_reqs
        computed.update(zip(cached.req_ids, cached.num_computed_tokens, strict=True))
        for request, _ in running:
            computed.pop(request.request_id, None)
        for request_id, tokens in computed.items():
            prompt = self.requests[request_id].num_prompt_tokens
            logger.info("Request %s started running, prompt: %d, computed: %d", request_id, prompt, tokens)
