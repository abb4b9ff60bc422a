"""The requests of a fixed case: equally long lists of token ids, each with a different first token."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

from kvconform.cases.rows import BLOCK_SIZE, CaseRow
from kvconform.errors import InputError
from kvconform.models.tokenizer import Tokenizer
from kvconform.traces.trace import Request, Trace, build_trace, refuse_oversized


@dataclass(frozen=True)
class FixedShape:
    """The lengths, number and arrival rate of a fixed case's requests."""

    input_tokens: int
    output_tokens: int
    requests: int
    per_gpu_rate: float
    tp: int
    max_model_len: int

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if not 0 < value < math.inf:
                raise InputError(f"{name} must be finite and positive, not {value}")
        if not math.isfinite(self.per_gpu_rate * self.tp + self.arrival(self.requests)):
            raise InputError(
                f"per_gpu_rate {self.per_gpu_rate} gives arrival times that are not finite. "
                "Use a realistic rate."
            )
        if self.input_tokens + self.output_tokens > self.max_model_len:
            raise InputError(
                f"{self.input_tokens} input and {self.output_tokens} output tokens are over "
                f"the model's length of {self.max_model_len}. Use a shorter input or output."
            )
        refuse_oversized(self.requests * -(-self.input_tokens // BLOCK_SIZE), "the case")

    def arrival(self, index: int) -> float:
        return index / (self.per_gpu_rate * self.tp)

    def trace(self) -> Trace:
        requests = [
            Request(self.arrival(index), self.input_tokens, self.output_tokens, session=index)
            for index in range(self.requests)
        ]
        return build_trace(requests, BLOCK_SIZE)

    def rows(self, tokenizer: Tokenizer) -> Iterator[CaseRow]:
        candidates = tokenizer.ordinary_ids()
        if self.requests >= len(candidates):
            raise InputError(
                f"{self.requests} requests need {self.requests + 1} non-special tokens to start differently, "
                f"but {tokenizer.name} has only {len(candidates)}. Use fewer requests."
            )
        for index in range(self.requests):
            prompt = [candidates[index + 1]] + [candidates[0]] * (self.input_tokens - 1)
            row = CaseRow(index, self.arrival(index), self.input_tokens, 0, index, [], {"prompt": prompt})
            yield row.with_output_length(self.output_tokens)
