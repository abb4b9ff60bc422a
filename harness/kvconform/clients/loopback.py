"""HTTP calls to a server that kvconform started, which gets thousands of small requests in a run."""

import json
from contextlib import closing
from http.client import HTTPConnection

from kvconform.clients.http import Headers, HttpClient, HttpResponse
from kvconform.support import limits
from kvconform.support.documents import Document


class LoopbackClient(HttpClient):
    """A client for vLLM on loopback, which takes less than a third of `HttpClient`'s CPU time for a call.

    It has no TLS, proxy or API key. Its timeout is for each read, since vLLM sends an answer in one piece.
    """

    def _send(self, path: str, body: Document | None, headers: Headers, timeout_s: float) -> HttpResponse:
        content = json.dumps(body).encode() if body else None
        headers = headers | {"Connection": "close"} | ({"Content-Type": "application/json"} if body else {})
        with closing(HTTPConnection(self.url.removeprefix("http://"), timeout=timeout_s)) as connection:
            connection.request("GET" if body is None else "POST", path, content, headers)
            with connection.getresponse() as response:
                if (response.length or 0) > limits.ANSWER_BYTES:
                    raise self._oversize_error(path)
                return HttpResponse(response.status, response.read().decode(errors="replace"))
