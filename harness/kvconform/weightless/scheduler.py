"""vLLM's own scheduler, with a log line for each start and preemption. It changes no decision."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from vllm.logger import init_logger
from vllm.v1.core.sched.async_scheduler import AsyncScheduler
from vllm.v1.core.sched.scheduler import Scheduler

logger = init_logger("vllm.kvconform")  # vLLM prints only the loggers under its own name


@contextmanager
def never_fatal() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        logger.warning("kvconform cannot log this step: %s: %s", type(error).__name__, error)


class LoggingScheduler(Scheduler):
    def __new__(cls, *args: Any, **kwargs: Any) -> "LoggingScheduler":
        # Naming a scheduler class turns off vLLM's own choice between its two, so make that choice here.
        config = kwargs.get("vllm_config") or args[0]
        if config.scheduler_config.async_scheduling:
            return object.__new__(type(cls.__name__, (cls, AsyncScheduler), {}))
        return object.__new__(cls)

    def schedule(self, *args: Any, **kwargs: Any) -> Any:
        running = []
        with never_fatal():
            running = [(request, request.num_preemptions) for request in self.running]
        step = super().schedule(*args, **kwargs)
        with never_fatal():
            self._log_changes(running, step)
        return step

    def _log_changes(self, running: list[tuple[Any, int]], step: Any) -> None:
        for request, preemptions in running:
            if request.num_preemptions > preemptions:
                logger.info("Request %s preempted", request.request_id)
        computed = {request.req_id: request.num_computed_tokens for request in step.scheduled_new_reqs}
        seen = step.scheduled_cached_reqs
        computed.update(zip(seen.req_ids, seen.num_computed_tokens, strict=True))
        for request, _ in running:
            computed.pop(request.request_id, None)
        for name, tokens in computed.items():
            prompt = self.requests[name].num_prompt_tokens
            logger.info("Request %s started running, prompt: %d, computed: %d", name, prompt, tokens)
