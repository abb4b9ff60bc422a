"""Each benchmark tool's dataset format, and the command that replays it with its shared prefixes intact."""

import shlex
from collections.abc import Callable
from dataclasses import dataclass

from kvconform.support.documents import Document, compact_json
from kvconform.traces.trace import Trace
from kvconform.traces.writer import to_milliseconds

_PLACEHOLDER = "\0"
"""Marks the place of the prompt text in a row, until the text is spliced into the row's JSON."""
_PLACEHOLDER_IN_JSON = b"\\u0000"


@dataclass(frozen=True)
class BenchmarkRun:
    """The values that go into a benchmark tool's command line."""

    dataset: str
    requests: int
    model: str
    tokenizer: str
    url: str
    body: Document
    """The fields that each request needs in addition to those that the tool sets."""


@dataclass(frozen=True)
class DatasetFormat:
    """One benchmark tool's dataset format: the fields of a row, and the command that runs the dataset."""

    text_key: str
    fields: Callable[[float, int, int], Document]
    """Builds a row from a request's arrival time in seconds, its input length and its output length."""
    command: Callable[[BenchmarkRun], list[str]] | None

    def fields_of(self, trace: Trace, index: int) -> Document:
        arrival = float(trace.arrivals[index] - trace.arrivals[0])
        return self.fields(arrival, int(trace.input_lengths[index]), int(trace.output_lengths[index]))

    def row(self, trace: Trace, index: int, text: bytes) -> list[bytes]:
        """Return one JSON line as a list of byte strings.

        The text needs no escaping, and is not joined here because copying it costs more than generating it.
        """
        before, after = compact_json(self.fields_of(trace, index)).encode().split(_PLACEHOLDER_IN_JSON)
        return [before, text, after + b"\n"]

    def command_line(self, run: BenchmarkRun) -> str | None:
        return shlex.join(self.command(run)) if self.command else None


def _vllm_command(run: BenchmarkRun) -> list[str]:
    return [
        *(
            "vllm",
            "bench",
            "serve",
            "--base-url",
            run.url,
            "--model",
            run.model,
            "--tokenizer",
            run.tokenizer,
        ),
        *("--backend", "openai", "--dataset-name", "custom", "--dataset-path", run.dataset),
        *("--skip-chat-template", "--disable-shuffle", "--custom-output-len", "-1", "--ignore-eos"),
        *("--no-oversample", "--num-prompts", str(run.requests), "--ready-check-timeout-sec", "0"),
        # These rows have no timestamps, and concurrent requests could reach the server in any order.
        *("--max-concurrency", "1"),
        *(("--extra-body", compact_json(run.body)) if run.body else ()),
    ]


def _aiperf_command(run: BenchmarkRun) -> list[str]:
    return [
        *("aiperf", "profile", "--url", run.url, "--model", run.model, "--tokenizer", run.tokenizer),
        *("--endpoint-type", "completions", "--custom-dataset-type", "mooncake_trace"),
        *("--input-file", run.dataset, "--fixed-schedule"),
        *("--extra-inputs", compact_json({"ignore_eos": True} | run.body)),
    ]


def _guidellm_command(run: BenchmarkRun) -> list[str]:
    backend = {
        "kind": "openai_http",
        "target": run.url,
        "model": run.model,
        "request_format": "/v1/completions",
    }
    return [
        *(
            "guidellm",
            "run",
            "--backend",
            compact_json(backend | ({"extras": {"body": run.body}} if run.body else {})),
        ),
        *("--data", compact_json({"kind": "json_file", "path": run.dataset}), "--profile", "kind=replay"),
        *("--tokenizer", compact_json({"kind": "huggingface_auto", "model": run.tokenizer})),
    ]


DATASET_FORMATS = {
    "vllm": DatasetFormat(
        "prompt", lambda _, __, output: {"prompt": _PLACEHOLDER, "output_tokens": output}, _vllm_command
    ),
    "dynamo": DatasetFormat(
        "input_text",
        lambda arrival, length, output: {
            "timestamp": to_milliseconds(arrival),
            "input_length": length,
            "output_length": output,
            "input_text": _PLACEHOLDER,
        },
        None,
    ),
    "aiperf": DatasetFormat(
        "text_input",
        lambda arrival, _, output: {
            "timestamp": to_milliseconds(arrival),
            "text_input": _PLACEHOLDER,
            "output_length": output,
        },
        _aiperf_command,
    ),
    "guidellm": DatasetFormat(
        "prompt",
        lambda arrival, length, output: {
            "prompt": _PLACEHOLDER,
            "prompt_tokens_count": length,
            "output_tokens_count": output,
            "relative_timestamp": round(arrival, 6),
        },
        _guidellm_command,
    ),
}
