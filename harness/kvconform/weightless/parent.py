"""The parent process, which imports vLLM once and forks an engine for each job.

Run it as `python -m kvconform_weightless.parent DESCRIPTOR`.
"""

import gc
import importlib
import sys

from msgspec.structs import replace

from . import arguments, confinement, failures, forks, harmony, pipeline, questions, ranks, releases, warmup
from .hooks import has_applied, hook, require
from .protocol import Job, Serve, Simulate

_SCHEDULER_HOOK = "scheduler log"
_RENDERERS = 2


def _prepare(job: Job) -> None:
    if isinstance(job.task, Serve):
        warmup.import_api_server()
    warmup.load_model_files(job.arguments[0], "--trust-remote-code" in job.arguments)
    # Otherwise each child's garbage collector would touch the parent's heap, and so copy it.
    gc.freeze()


def _load_scheduler() -> None:
    with hook(_SCHEDULER_HOOK):
        require(importlib.import_module(f"{__package__}.scheduler").Scheduler, "schedule", "add_request")
        importlib.import_module(f"{__package__}.burst_scheduler")


def _release_specific_flags(job: Job) -> list[str]:
    """Return the flags that kvconform adds to `vllm serve` only if this release supports them."""
    flags = []
    is_multimodal = job.is_multimodal
    # Hits can still be observed if kvconform's scheduler could not be loaded.
    if has_applied(_SCHEDULER_HOOK) and not isinstance(job.task, Simulate):
        flags.append(f"--scheduler-cls={__package__}.burst_scheduler.WeightlessScheduler")
    # Each renderer is a thread with a copy of the tokenizer. A multimodal model allows only one.
    if releases.has_engine_argument("renderer_num_workers"):
        flags.append(f"--renderer-num-workers={1 if is_multimodal else _RENDERERS}")
    # A case without images has no files for the image processor.
    if is_multimodal and not job.takes_images and releases.has_engine_argument("language_model_only"):
        flags.append("--language-model-only")
    return flags


def _run_job(job: Job) -> None:
    """Run the job's task in the forked process: serve, simulate or answer a question."""
    from vllm.entrypoints.cli.main import main

    from .platform import confirm_hooks
    from .simulation.main import simulate

    confirm_hooks()
    if job.abbreviations:
        arguments.confirm_abbreviations(job.abbreviations)
    pipeline.allow_one_process()
    unsafe = arguments.free_text_arguments(job.unverified_arguments) if job.unverified_arguments else []

    def command(words: list[str]) -> list[str]:
        model, *flags = words
        return [
            "serve",
            model,
            *_release_specific_flags(job),
            *(flag for flag in flags if flag not in unsafe),
        ]

    argv = command(job.arguments)
    if isinstance(job.task, Simulate):
        pool = job.task.decode_pool
        simulate(
            argv, replace(job.task, decode_pool=pool and replace(pool, arguments=command(pool.arguments)))
        )
    if not isinstance(job.task, Serve):
        questions.answer(argv, job.task)
    if job.task.has_ranks:
        ranks.confine_stores()
        ranks.speed_up_heartbeat()
    sys.argv = ["vllm", *argv]
    main()


if __name__ == "__main__":
    gc.disable()  # Imports create many objects but little garbage.
    harmony.stay_offline()
    warmup.import_vllm()
    _load_scheduler()
    if job := forks.serve(int(sys.argv[1]), _prepare):
        gc.enable()
        confinement.stay_on_loopback()
        with failures.recording_errors():
            _run_job(job)
