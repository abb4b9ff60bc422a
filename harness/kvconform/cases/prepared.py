"""A case with all that it takes to send it."""

from dataclasses import dataclass, replace
from functools import cached_property
from uuid import uuid4

import numpy as np

from kvconform.cases.case import Case
from kvconform.cases.folder import CaseFolder
from kvconform.cases.materialize import text_bodies
from kvconform.cases.request_bodies import live_requests
from kvconform.cases.workload import Workload
from kvconform.models.tokenizer import Tokenizer, Tokens
from kvconform.support.documents import Document
from kvconform.traces.trace import Trace


@dataclass(frozen=True, eq=False, repr=False)
class PreparedCase:
    case: Case
    workload: Workload
    tokenizer: Tokenizer
    folder: CaseFolder | None
    """None under load, and where the text is generated as it is needed and never written."""

    @property
    def trace(self) -> Trace:
        return self.workload.trace

    @cached_property
    def bodies(self) -> list[Document]:
        """As completions, which is how the case folder has them."""
        if self.folder:
            return [row.body for row in self.folder.rows]
        return list(text_bodies(self.trace, self.tokenizer, 0, self.case.server_adds_bos))

    @cached_property
    def requests(self) -> list[Document]:
        """Over the case's own API, and with their ranks and replies."""
        return live_requests(self.case, self.workload, self.bodies)

    def with_trace(self, trace: Trace) -> "PreparedCase":
        """Another case for the same server, sent as a case file with only this trace would be."""
        case = replace(self.case, id=uuid4().hex, api="completions")
        return PreparedCase(case, Workload(trace, list(range(len(trace)))), self.tokenizer, None)


def encode_folder(folder: CaseFolder, tokenizer: Tokenizer) -> list[Tokens]:
    """Each written prompt as a server would take it."""
    texts = {
        special: tokenizer.encode_all(
            [
                row.body["prompt"]
                for row in folder.rows
                if isinstance(row.body["prompt"], str) and row.adds_special_tokens == special
            ],
            special,
        )
        for special in (False, True)
    }
    return [
        next(texts[row.adds_special_tokens])
        if isinstance(row.body["prompt"], str)
        else np.array(row.body["prompt"], dtype=np.int32)
        for row in folder.rows
    ]
