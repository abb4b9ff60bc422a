"""`python -m kvconform_weightless.parent DESCRIPTOR`: import vLLM once, and fork each `vllm serve`."""

import gc
import sys

from . import forks, harmony, ranks, warmup


def _prepare(job: forks.Job) -> None:
    warmup.load_model_files(job["arguments"][0], "--trust-remote-code" in job["arguments"])
    gc.freeze()  # else each child's collections walk the parent's heap, and so copy it


def _serve(arguments: list[str], is_multimodal: bool, takes_images: bool) -> None:
    from vllm.engine.arg_utils import EngineArgs
    from vllm.entrypoints.cli.main import main

    # Each renderer gets a copy of the tokenizer, which takes a second. Multimodal models can have only one.
    renderers = 1 if is_multimodal else warmup.RENDERERS
    few_copies = (
        [f"--renderer-num-workers={renderers}"] if hasattr(EngineArgs, "renderer_num_workers") else []
    )
    # Without images there are no files for their processor.
    is_text_only = is_multimodal and not takes_images and hasattr(EngineArgs, "language_model_only")
    text_only = ["--language-model-only"] if is_text_only else []
    model, *flags = arguments
    sys.argv = ["vllm", "serve", model, *few_copies, *text_only, *flags]
    main()


if __name__ == "__main__":
    gc.disable()  # imports make little garbage, and many objects
    harmony.stay_offline()
    warmup.import_vllm()
    if job := forks.serve(int(sys.argv[1]), _prepare):
        gc.enable()
        if job["has_ranks"]:
            ranks.confine_stores()
            ranks.hasten_heartbeat()
        _serve(job["arguments"], job["is_multimodal"], job["takes_images"])
