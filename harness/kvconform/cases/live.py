"""A case's requests as they are sent one at a time."""

from kvconform.cases.case import Case
from kvconform.cases.folder import CaseFolder
from kvconform.cases.rows import exact_output
from kvconform.cases.workload import Workload
from kvconform.support.documents import Document

DIRECTIONS = "kvconform"
"""A key of a body that is for the target, and not for its server: the API, and the reply to play back."""


def live_requests(case: Case, workload: Workload, folder: CaseFolder) -> list[Document]:
    bodies = [row.body for row in folder.rows]
    if not (workload.texts and workload.trace.tokens):
        return bodies
    requests = []
    for body, one, known in zip(bodies, workload.texts, workload.trace.tokens.replies.tolist(), strict=True):
        if case.api != "completions":
            body = {key: value for key, value in one.text.body.items() if key != "cache_salt"} | exact_output(
                body["max_tokens"]
            )
        # Tools are still rendered, and the server then needs no parser and applies no grammar.
        if body.get("tools"):
            body |= {"tool_choice": "none" if case.api == "chat" else {"type": "none"}}
        requests.append(body | {DIRECTIONS: {"api": case.api, "reply": one.reply[:known].tolist()}})
    return requests
