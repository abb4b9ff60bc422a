"""Parses the log lines in which vLLM's scheduler and LMCache report each request's hit."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path

from kvconform.errors import InputError, warn
from kvconform.support.documents import Document
from kvconform.support.files import bounded_lines, open_text, user_path

RequestId = int | str

_START = re.compile(r"Request (\S+) started running, prompt: (\d{1,18}), computed: (\d{1,18})")
_PREEMPTION = re.compile(r"Request (\S+) preempted")
_KV_CHECK = re.compile(r"Request (\S+) KV checked, reused: (\d{1,18}), wrong: (\d{1,18})")
_KV_NOT_CHECKED = re.compile(r"Request \S+ KV not checked: (.+)")
_EXTERNAL_HIT = re.compile(r"Request (\S+) hit through a connector: (\d{1,18})")
_SERVER_HIT = re.compile(
    r"Prefetch request completed \(L1\+L2\): (\d{1,18})/\d+ retained keys"
    r".{0,500}?external_request_id=([^\s,)]+)"
)
_CONNECTOR_HIT = re.compile(r"Reqid: (\S+), Total tokens \d+, .{0,500}?LMCache hit tokens: (\d{1,18}|None)")
_VERSION = re.compile(r"LLM engine \(v(\d[\w.+]*)\)")


@dataclass(frozen=True)
class LoggedStart:
    """One start of a request, as the scheduler logged it. `computed_tokens` were already cached."""

    prompt_tokens: int
    computed_tokens: int


@dataclass
class EngineLog:
    """The per-request facts that were found in a log of vLLM or LMCache."""

    starts: dict[RequestId, list[LoggedStart]] = field(default_factory=dict)
    """Each request's starts, with the requests in the order in which they first started.

    Only a request's first start is a prefix cache hit. A later start follows a preemption.
    """
    preempted: list[RequestId] = field(default_factory=list)
    kv_checks: dict[RequestId, tuple[int, int]] = field(default_factory=dict)
    """For each request, the tokens reused at its first start, and the most with wrong KV at any step."""
    kv_unchecked: str | None = None
    """The reason why the worker stopped checking the shadow KV, if it did."""
    external_hits: dict[RequestId, int] = field(default_factory=dict)
    """The part of each request's `cached_tokens` that came through a KV connector."""
    server_hit_chunks: dict[RequestId, int] = field(default_factory=dict)
    """Each request's hit in chunks, as LMCache's server logged it."""
    connector_hit_tokens: dict[RequestId, int] = field(default_factory=dict)
    """Each request's hit in tokens, as LMCache's connector logged it."""
    vllm_version: str | None = None

    def first_starts(self) -> list[LoggedStart]:
        """Return each request's first start, sorted by id if the ids are consecutive, else in log order."""
        numbers = {
            name: re.fullmatch(r"(?:cmpl-|chatcmpl-)?(\d{1,18})(?:-0)?(?:-[0-9a-f]{8})?", str(name))
            for name in self.starts
        }
        by_number = {int(match[1]): name for name, match in numbers.items() if match}
        is_numbered = (
            len(by_number) == len(self.starts) > 0 and max(by_number) - min(by_number) == len(by_number) - 1
        )
        names = [by_number[number] for number in sorted(by_number)] if is_numbered else list(self.starts)
        return [self.starts[name][0] for name in names]


def _request_id(text: str) -> RequestId:
    return int(text) if re.fullmatch(r"0|[1-9][0-9]{0,99}", text) else text


def parse_log(lines: Iterable[str]) -> EngineLog:
    log = EngineLog()
    for line in lines:
        for name, prompt, computed in _START.findall(line):
            log.starts.setdefault(_request_id(name), []).append(LoggedStart(int(prompt), int(computed)))
        log.preempted += map(_request_id, _PREEMPTION.findall(line))
        for name, reused, wrong in _KV_CHECK.findall(line):
            first_reused, wrong_before = log.kv_checks.get(_request_id(name), (int(reused), 0))
            log.kv_checks[_request_id(name)] = first_reused, max(wrong_before, int(wrong))
        if stop := _KV_NOT_CHECKED.search(line):
            log.kv_unchecked = stop[1]
        for name, tokens in _EXTERNAL_HIT.findall(line):
            log.external_hits[_request_id(name)] = int(tokens)
        for chunks, name in _SERVER_HIT.findall(line):
            log.server_hit_chunks.setdefault(_request_id(name), int(chunks))
        for name, tokens in _CONNECTOR_HIT.findall(line):
            if tokens != "None":  # None means that the lookup was pending. A later line has its result.
                log.connector_hit_tokens.setdefault(_request_id(name), int(tokens))
        if version := _VERSION.search(line):
            log.vllm_version = version[1]
    return log


def read_log(path: Path, offset: int = 0, containing: str = "") -> EngineLog:
    """Parse a log from `offset` on, using only the lines that contain the text `containing`."""
    with open_text(path, errors="replace") as file:
        if offset:
            file.seek(offset)
        return parse_log(
            line for line in bounded_lines(file, path) if containing in line and _is_whole(line, path)
        )


def _is_whole(line: str, path: Path) -> bool:
    """Return whether a line is complete, and warn if not. A half-written last line may have lost digits."""
    patterns = (_START, _KV_CHECK, _EXTERNAL_HIT, _CONNECTOR_HIT, _SERVER_HIT)
    is_cut = not line.endswith("\n") and any(
        found.end() == len(line) for pattern in patterns for found in pattern.finditer(line)
    )
    if is_cut:
        warn(f"{path}: left out the half-written last line")
    return not is_cut


def summarize_log(
    path: str, estimated_hit_tokens: int | None, estimated_lmcache_tokens: int | None, chunk_size: int
) -> Document:
    """Return the JSON document that `kvconform summarize-log` prints."""
    log = read_log(user_path(path))
    summary = _scheduler_summary(log, estimated_hit_tokens) if log.starts or log.preempted else {}
    server = {name: chunks * chunk_size for name, chunks in log.server_hit_chunks.items()}
    # The server's lines and the connector's lines report the same requests, so the two are never added.
    for form, hits in (("server", server), ("connector", log.connector_hit_tokens)):
        if hits:
            section: Document = {
                "hit_tokens": sum(hits.values()),
                "hit_tokens_by_request": {str(name): tokens for name, tokens in hits.items()},
            }
            if estimated_lmcache_tokens is not None:
                section["estimated_hit_tokens"] = estimated_lmcache_tokens
                section["matches_estimate"] = section["hit_tokens"] == estimated_lmcache_tokens
            summary[f"lmcache_{form}"] = section
    if not summary:
        raise InputError(
            f"{path}: no scheduler line ('Request N started running, "
            "...') and no LMCache hit line is in this log. "
            "Stock vLLM does not write scheduler lines. docs/guides/run-the-checks.md says how to get them."
        )
    return summary | {"stdout_log": path}


def _scheduler_summary(log: EngineLog, estimate: int | None) -> Document:
    computed = [[start.computed_tokens for start in starts] for starts in log.starts.values()]
    totals = {
        "all_starts": sum(map(sum, computed)),
        "first_start_per_request": sum(tokens[0] for tokens in computed),
        "last_start_per_request": sum(tokens[-1] for tokens in computed),
        "max_per_request": sum(map(max, computed)),
    }
    repeated = {name: starts for name, starts in log.starts.items() if len(starts) > 1}
    summary: Document = {
        "computed_tokens": totals,
        "preempted_request_ids": log.preempted,
        "preemptions": len(log.preempted),
        "repeated_request_ids": sorted(repeated, key=lambda name: (isinstance(name, str), name)),
        "repeated_starts": {
            str(name): [vars(start) for start in starts] for name, starts in repeated.items()
        },
        "starts_total": sum(map(len, computed)),
        "unique_requests": len(computed),
    }
    if estimate is not None:
        summary["estimated_prefix_hit_tokens"] = estimate
        summary["matches_estimate"] = {way: total == estimate for way, total in totals.items()}
    return summary
