"""Parsing of the output of `vllm serve --enable-log-requests` into rows."""

import ast
import re
from collections.abc import Iterable, Iterator
from datetime import UTC, datetime
from pathlib import Path

from cachetools import FIFOCache

from kvconform.support.documents import Document
from kvconform.traces.readers.values import parse_nested_json

LINE = re.compile(
    r"(?:DEBUG|INFO|WARNING|ERROR)\S* (?:\x1b\[\d+m)?(\d\d)-(\d\d) (\d\d):(\d\d):(\d\d)\S* \S*\[\S+\]\S* "
)
PREFIX_CHARACTERS = 400  # This covers vLLM's line prefix and any prefix that a container runtime adds.
_TEXT = r"""'(?:[^'\\]++|\\.)*+'|"(?:[^"\\]++|\\.)*+"|None"""
_BODY = re.compile(r"Request (\S+) JSON body: (.*)")
_PROMPT = re.compile(rf"(?:Request (\S+) details|Received request (\S+)): prompt: ({_TEXT})")
_RECEIVED = re.compile(r"Received request (\S+): ")
_MENTIONS_A_REQUEST = re.compile(r"Received\srequest")
_OUTPUT = re.compile(rf"Generated response (\S+)(?: \(streaming complete\))?: output: ({_TEXT})")
_IDS = re.compile(r"prompt_token_ids: (\[[\d, ]*\])")
_LIMIT = re.compile(r"\bmax_tokens=(\d+)")
_CHOICES = re.compile(r"\(n=(\d+)")
_ADAPTER = re.compile(r"lora_name='([^']*)'")
_MAX_LOG_LEN = re.compile(r"max_log_len'?[:=] ?(\d+)")
_REQUEST_ID = re.compile(r"(?:chatcmpl-|cmpl-)?(.+?)(?:-\d{1,3})?")
_MAX_PENDING_REQUESTS = 1000
_LEAP_YEAR = 2024  # vLLM prints no year, and a leap year makes February 29 valid.
DAMAGED = "this line of the vLLM log is truncated or damaged. Give --skip-bad-rows to leave such lines out."
_TRUNCATED_PROMPT = (
    "--max-log-len has cut its prompt short. Start vLLM without that flag, and take a new log."
)


def calls_in(path: Path, lines: Iterable[str]) -> Iterator[tuple[str, Document | str]]:
    """Yield the location and the fields of each request and response in a vLLM log.

    For a line that cannot be used, an error message takes the place of the fields.
    """
    bodies: FIFOCache[str, object] = FIFOCache(_MAX_PENDING_REQUESTS)
    prompts: FIFOCache[str, Document] = FIFOCache(_MAX_PENDING_REQUESTS)
    year = _LEAP_YEAR
    last_month = 0
    max_log_len = None
    for number, line in enumerate(lines, 1):
        if not (start := LINE.search(line, 0, PREFIX_CHARACTERS)):
            if _MENTIONS_A_REQUEST.search(line, 0, PREFIX_CHARACTERS):
                yield f"{path}, line {number}", DAMAGED
            continue
        where = f"{path}, line {number}"
        message = line[start.end() :]
        month, day, hour, minute, second = map(int, start.groups())
        if month < last_month - 6:  # The log has crossed into a new year.
            year += 1
        last_month = month
        try:
            if match := _BODY.match(message):
                bodies[match[1]] = parse_nested_json(match[2])
            elif match := _OUTPUT.match(message):
                reply = {"text": ast.literal_eval(match[2]), "finish_reason": message.split()[-1]}
                yield where, {"request_id": match[1], "response": {"choices": [reply]}}
            elif match := _PROMPT.match(message):
                prompts[match[1] or match[2]] = _parse_prompt(match[3], message[match.end() :])
            elif "args" in message[:30] and (match := _MAX_LOG_LEN.search(message)):
                max_log_len = int(match[1])
            if received := _RECEIVED.match(message):
                request_id = received[1]
                settings = message[match.end() if match else 0 :]
                if "lora_request: " not in settings:
                    raise ValueError
                id_match = _REQUEST_ID.fullmatch(request_id)
                request = _build_request(
                    bodies.get(id_match[1] if id_match else request_id),
                    prompts.pop(request_id, {}),
                    max_log_len,
                )
                time = datetime(year, month, day, hour, minute, second, tzinfo=UTC).timestamp()
                yield (
                    where,
                    request if isinstance(request, str) else _build_row(request_id, time, request, settings),
                )
        except (ValueError, SyntaxError):
            yield where, DAMAGED


def _parse_prompt(literal: str, rest: str) -> Document:
    ids = _IDS.search(rest)
    return {
        "prompt": ast.literal_eval(literal),
        "prompt_token_ids": parse_nested_json(ids[1]) if ids else None,
    }


def _build_request(body: object, prompt: Document, max_log_len: int | None) -> Document | str:
    """Build a request from its logged body and rendered prompt, or return an error message if it was cut.

    A chat body is preferred, because it has the salt and the images, which the rendered prompt lacks.
    """
    if isinstance(body, dict) and "prompt" not in body:
        return body
    lengths = [len(value) for value in prompt.values() if value]
    if max_log_len in lengths or (len(lengths) == 2 and lengths[0] == lengths[1] > 16):
        return _TRUNCATED_PROMPT
    body_fields = body if isinstance(body, dict) else {}
    if not lengths:
        return body_fields
    kept = {
        name: body_fields[name]
        for name in ("model", "cache_salt", "kv_transfer_params")
        if name in body_fields
    }
    return kept | prompt | {"add_special_tokens": body_fields.get("add_special_tokens", False)}


def _build_row(request_id: str, time: float, request: Document, settings: str) -> Document:
    limit, choices, adapter = (pattern.search(settings) for pattern in (_LIMIT, _CHOICES, _ADAPTER))
    return {
        "request_id": request_id,
        "timestamp": time,
        "call_type": "embeddings" if "PoolingParams" in settings else "completion",
        # A vLLM server has one base model, so model names differ only by alias or by adapter.
        "request": request
        | {"model": None, "max_tokens": limit[1] if limit else None, "n": choices[1] if choices else None},
        "lora_name": adapter[1] if adapter else None,
    }
