"""`python -m kvconform_weightless.parent DESCRIPTOR`: import vLLM once, and fork each engine."""

import gc
import importlib
import sys

from . import arguments, confinement, failures, forks, harmony, questions, ranks, releases, warmup
from .hooks import has_applied, hook, require
from .protocol import Job, Serve, Simulate

_SCHEDULER_HOOK = "scheduler log"


def _prepare(job: Job) -> None:
    warmup.load_model_files(job.arguments[0], "--trust-remote-code" in job.arguments)
    gc.freeze()  # else each child's collections walk the parent's heap, and so copy it


def _load_scheduler() -> None:
    with hook(_SCHEDULER_HOOK):
        require(importlib.import_module(f"{__package__}.scheduler").Scheduler, "schedule", "add_request")
        importlib.import_module(f"{__package__}.bursts")


def _own_flags(job: Job) -> list[str]:
    """Those that depend on what this release has."""
    flags, is_multimodal = [], job.is_multimodal
    # Without that scheduler, hits can still be observed.
    if has_applied(_SCHEDULER_HOOK) and not isinstance(job.task, Simulate):
        flags.append(f"--scheduler-cls={__package__}.bursts.WeightlessScheduler")
    # Each renderer gets a copy of the tokenizer, which takes a second. Multimodal models can have only one.
    if releases.has_engine_argument("renderer_num_workers"):
        flags.append(f"--renderer-num-workers={1 if is_multimodal else warmup.RENDERERS}")
    # Without images there are no files for their processor.
    if is_multimodal and not job.takes_images and releases.has_engine_argument("language_model_only"):
        flags.append("--language-model-only")
    return flags


def _serve(job: Job) -> None:
    from vllm.entrypoints.cli.main import main

    from .platform import confirm_hooks
    from .simulation.main import simulate

    confirm_hooks()
    if job.abbreviations:
        arguments.confirm_abbreviations(job.abbreviations)
    model, *flags = job.arguments
    if job.unvouched:
        unsafe = arguments.taken_as_free_text(job.unvouched)
        flags = [word for word in flags if word not in unsafe]
    words = ["serve", model, *_own_flags(job), *flags]
    if isinstance(job.task, Simulate):
        simulate(words, job.task)
    if not isinstance(job.task, Serve):
        questions.answer(words, job.task)
    if job.task.has_ranks:
        ranks.confine_stores()
        ranks.hasten_heartbeat()
    sys.argv = ["vllm", *words]
    main()


if __name__ == "__main__":
    gc.disable()  # imports make little garbage, and many objects
    harmony.stay_offline()
    warmup.import_vllm()
    _load_scheduler()
    if job := forks.serve(int(sys.argv[1]), _prepare):
        gc.enable()
        confinement.stay_on_loopback()
        with failures.noting():
            _serve(job)
