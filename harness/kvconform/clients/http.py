"""HTTP calls to a server. Nothing is ever retried: a retry would change the cache."""

import json
import os
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar
from urllib.parse import urlsplit

import certifi
import msgspec
import requests

from kvconform.clients.metrics import Metrics
from kvconform.errors import EngineError, InputError
from kvconform.support import limits
from kvconform.support.documents import Document
from kvconform.support.secrets import API_KEY_VARIABLE, without_secrets

_CA_VARIABLES = ("REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE", "SSL_CERT_FILE")
T = TypeVar("T")
Headers = dict[str, str]


def base_url(text: str) -> str:
    """A server's root, from any of the ways in which people write it."""
    try:
        parts = urlsplit(text if "://" in text else f"http://{text}")
        usable = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        usable = False
    if not usable or parts.username or parts.password or parts.query:
        raise InputError(
            f"a server's URL looks like http://HOST:PORT. An API key belongs in {API_KEY_VARIABLE}."
        )
    return f"{parts.scheme}://{parts.netloc}{parts.path.rstrip('/').removesuffix('/v1')}"


def _trusted_authorities() -> Path:
    for variable in filter(os.environ.get, _CA_VARIABLES):
        if not (path := Path(os.environ[variable])).exists():
            raise InputError(f"{variable} names {path}, which does not exist")
        return path
    return Path(certifi.where())


@dataclass(frozen=True)
class HttpResponse:
    status: int
    text: str


class HttpClient:
    def __init__(
        self,
        url: str,
        timeout_s: float,
        key: str | None = None,
        log_end: Callable[[], str] = str,
        known_failure: Callable[[str], EngineError | None] = lambda _: None,
    ) -> None:
        """`known_failure` gives the cause that a server of ours has noted, followed by the given details."""
        self.url = url
        self.timeout_s = timeout_s
        self.headers = {"Authorization": f"Bearer {key}"} if key else {}
        self.uses_proxies = urlsplit(url).hostname not in ("127.0.0.1", "localhost", "::1")
        self.authorities = _trusted_authorities() if url.startswith("https") else None
        self._log_end, self._known_failure = log_end, known_failure
        self._lost: str | None = None

    def error(self, what: str, detail: str = "") -> EngineError:
        """Only the first line is stored, so what a server said, and its address, go after it."""
        details = f"\n{self.url}: {without_secrets(detail)[:300]}{self._log_end()}"
        return self._known_failure(details) or EngineError(what + details)

    def lose(self, cause: Exception) -> EngineError:
        """Later calls fail at once, so that a hung server costs one time limit."""
        if isinstance(cause, requests.Timeout | TimeoutError):
            self._lost = f"the server did not answer within {self.timeout_s:g} s (--engine-timeout sets this)"
        elif "CERTIFICATE_VERIFY_FAILED" in str(cause):
            self._lost = f"the server's certificate is not trusted. Name its CA's file in {_CA_VARIABLES[0]}"
        else:
            self._lost = "the server cannot be reached, or died"
        return self.error(self._lost, str(cause))

    def refuse_if_lost(self) -> None:
        if self._lost:
            raise self._known_failure("") or EngineError(f"{self._lost}, in an earlier check")

    def call(self, path: str, body: Document | None = None, headers: Headers | None = None) -> HttpResponse:
        """GET, or POST where there is a body. Any status is the caller's to judge."""
        self.refuse_if_lost()
        try:
            return self._send(path, body, headers or {}, self.timeout_s)
        except (requests.RequestException, TimeoutError) as error:
            raise self.lose(error) from None

    def json(
        self, path: str, shape: type[T], body: Document | None = None, headers: Headers | None = None
    ) -> T:
        return self.parsed(path, self.call(path, body, headers), shape)

    def parsed(self, path: str, answer: HttpResponse, shape: type[T]) -> T:
        if answer.status != 200:
            raise self.refusal(path, answer)
        try:
            document = json.loads(answer.text)
        except (ValueError, RecursionError):
            raise self.error(f"{path} did not answer with JSON", answer.text) from None
        return self.shaped(path, document, shape)

    def shaped(self, path: str, document: object, shape: type[T]) -> T:
        try:
            return msgspec.convert(document, shape)
        except msgspec.ValidationError as error:
            raise self.error(f"{path} answered in a form that kvconform does not know", str(error)) from None

    def refusal(self, path: str, answer: HttpResponse) -> EngineError:
        advice = f". Put the API key in {API_KEY_VARIABLE}" if answer.status in (401, 403) else ""
        return self.error(f"{path} answered {answer.status}{advice}", answer.text)

    def is_up(self, path: str) -> bool:
        try:
            return self._send(path, None, {}, 2).status == 200
        except (requests.RequestException, TimeoutError):
            return False

    def metrics(self) -> Metrics:
        answer = self.call("/metrics")
        return Metrics.parse(answer.text if answer.status == 200 else "")

    def _send(self, path: str, body: Document | None, headers: Headers, timeout_s: float) -> HttpResponse:
        """In a thread, since the library's limit is on each read, and a trickle of bytes never meets it."""
        answer: Future[HttpResponse] = Future()

        def exchange() -> None:
            try:
                answer.set_result(self._exchange(path, body, headers, timeout_s))
            except Exception as error:
                answer.set_exception(error)

        threading.Thread(target=exchange, daemon=True).start()
        return answer.result(timeout_s)

    def _exchange(self, path: str, body: Document | None, headers: Headers, timeout_s: float) -> HttpResponse:
        deadline, content = time.monotonic() + timeout_s, bytearray()
        # A connection of its own: a server may drop a kept one just as we reuse it.
        with requests.Session() as session:
            session.trust_env = self.uses_proxies
            response = session.request(
                "GET" if body is None else "POST",
                self.url + path,
                json=body or None,
                headers=self.headers | headers | {"Connection": "close"},
                timeout=timeout_s,
                allow_redirects=False,
                stream=True,
                verify=str(self.authorities) if self.authorities else True,
            )
            with response:
                for part in response.iter_content(2**16):
                    content += part
                    if time.monotonic() > deadline:
                        raise TimeoutError
                    if len(content) > limits.ANSWER_BYTES:
                        raise self.error(f"{path} answered with over {limits.ANSWER_BYTES:,} bytes")
        return HttpResponse(response.status_code, content.decode(errors="replace"))
