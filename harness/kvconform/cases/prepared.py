"""A case together with everything that is needed to send its requests."""

from dataclasses import dataclass, replace
from functools import cached_property
from uuid import uuid4

import numpy as np

from kvconform.cases.case import Case
from kvconform.cases.folder import CaseFolder
from kvconform.cases.materialize import text_bodies
from kvconform.cases.request_bodies import live_requests
from kvconform.cases.transfer_params import params_of
from kvconform.cases.workload import Workload
from kvconform.models.tokenizer import Tokenizer, Tokens
from kvconform.support.documents import Document
from kvconform.traces.trace import Trace


@dataclass(frozen=True, eq=False, repr=False)
class PreparedCase:
    """A case with its requests, its tokenizer and its case folder, ready to be sent to an engine."""

    case: Case
    workload: Workload
    tokenizer: Tokenizer
    folder: CaseFolder | None
    """The case folder. It is None for a simulated case, and where prompts are generated only in memory."""

    @property
    def trace(self) -> Trace:
        return self.workload.trace

    @cached_property
    def bodies(self) -> list[Document]:
        """Return the requests as completions bodies, which is the form in which a case folder stores them."""
        if self.folder:
            return [row.body for row in self.folder.rows]
        return list(text_bodies(self.trace, self.tokenizer, 0, self.case.server_adds_bos))

    @cached_property
    def streamed_bodies(self) -> list[Document]:
        """Return the completions bodies with their `kv_transfer_params`, which no case folder stores."""
        return [body | params_of(self.trace, index) for index, body in enumerate(self.bodies)]

    @cached_property
    def requests(self) -> list[Document]:
        """Return the request bodies for the case's API, each with its rank and the reply to play back."""
        return live_requests(self.case, self.workload, self.bodies)

    def with_trace(self, trace: Trace) -> "PreparedCase":
        """Return a case for the same server that sends `trace`, as a case file with only that trace would."""
        case = replace(self.case, id=uuid4().hex, api="completions")
        return PreparedCase(case, Workload(trace, list(range(len(trace)))), self.tokenizer, None)


def encode_folder(folder: CaseFolder, tokenizer: Tokenizer) -> list[Tokens]:
    """Tokenize each prompt of a case folder as a server would."""
    encoded_texts = {
        adds_special_tokens: tokenizer.encode_all(
            [
                row.body["prompt"]
                for row in folder.rows
                if isinstance(row.body["prompt"], str) and row.adds_special_tokens == adds_special_tokens
            ],
            adds_special_tokens,
        )
        for adds_special_tokens in (False, True)
    }
    return [
        next(encoded_texts[row.adds_special_tokens])
        if isinstance(row.body["prompt"], str)
        else np.array(row.body["prompt"], dtype=np.int32)
        for row in folder.rows
    ]
