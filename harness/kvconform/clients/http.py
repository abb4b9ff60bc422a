"""HTTP calls to a server. No call is ever retried, because a retry would change the server's cache."""

import json
import os
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass
from http.client import HTTPException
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
from kvconform.support.secrets import API_KEY_VARIABLE, redact_api_key

_CA_VARIABLES = ("REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE", "SSL_CERT_FILE")
_FAILED_EXCHANGE = (OSError, HTTPException)  # TimeoutError and the errors of requests are OSErrors.
T = TypeVar("T")
Headers = dict[str, str]


def base_url(text: str) -> str:
    """Return a server's root URL, from a form with or without the scheme, /v1 or a trailing slash."""
    try:
        parts = urlsplit(text if "://" in text else f"http://{text}")
        is_usable = bool(parts.scheme in ("http", "https") and parts.hostname and parts.port != 0)
    except ValueError:
        is_usable = False
    if not is_usable or parts.username or parts.password or parts.query:
        raise InputError(
            f"a server's URL looks like http://HOST:PORT. An API key belongs in {API_KEY_VARIABLE}."
        )
    return f"{parts.scheme}://{parts.netloc}{parts.path.rstrip('/').removesuffix('/v1')}"


def _ca_bundle() -> Path:
    """Return the CA bundle that the environment names, or else certifi's."""
    for variable in filter(os.environ.get, _CA_VARIABLES):
        if not (path := Path(os.environ[variable])).exists():
            raise InputError(f"{variable} names {path}, which does not exist. Correct it or unset it.")
        return path
    return Path(certifi.where())


@dataclass(frozen=True)
class HttpResponse:
    """The status and the body of an HTTP response."""

    status: int
    text: str


class HttpClient:
    """A client for one server, which reports every failure as an `EngineError`."""

    def __init__(
        self,
        url: str,
        timeout_s: float,
        key: str | None = None,
        log_end: Callable[[], str] = str,
        known_failure: Callable[[str], EngineError | None] = lambda _: None,
    ) -> None:
        """Both callbacks are for a server that kvconform started.

        `log_end` returns the end of its log. `known_failure` returns the error that the server recorded, if
        any, with the given details appended.
        """
        self.url = url
        self.timeout_s = timeout_s
        self.headers = {"Authorization": f"Bearer {key}"} if key else {}
        self.uses_proxies = urlsplit(url).hostname not in ("127.0.0.1", "localhost", "::1")
        self.ca_bundle = _ca_bundle() if url.startswith("https") else None
        self._log_end, self._known_failure = log_end, known_failure
        self._unreachable_reason: str | None = None

    def error(self, what: str, detail: str = "") -> EngineError:
        """Return an error with the first line `what`.

        Only that line is stored, so the server's address and its words (`detail`) come after it.
        """
        details = f"\n{self.url}: {redact_api_key(detail)[:300]}{self._log_end()}"
        return self._known_failure(details) or EngineError(what + details)

    def mark_unreachable(self, cause: Exception) -> EngineError:
        """Mark the server as unreachable, and return the error to raise.

        Later calls then fail at once, so that a hung server costs only one timeout.
        """
        if isinstance(cause, requests.Timeout | TimeoutError):
            self._unreachable_reason = (
                f"the server did not answer within {self.timeout_s:g} s. If it is only slow, raise "
                "--engine-timeout."
            )
        elif "CERTIFICATE_VERIFY_FAILED" in str(cause):
            self._unreachable_reason = (
                f"the server's certificate is not trusted. Set {_CA_VARIABLES[0]} to its CA's file."
            )
        else:
            self._unreachable_reason = (
                "the server cannot be reached, or died. Check that it is running, and read its log."
            )
        return self.error(self._unreachable_reason, str(cause))

    def raise_if_unreachable(self) -> None:
        if self._unreachable_reason:
            raise self._known_failure("") or EngineError(f"in an earlier check, {self._unreachable_reason}")

    def call(self, path: str, body: Document | None = None, headers: Headers | None = None) -> HttpResponse:
        """Send a GET, or a POST if there is a body, and return the response whatever its status."""
        self.raise_if_unreachable()
        try:
            return self._send(path, body, headers or {}, self.timeout_s)
        except _FAILED_EXCHANGE as error:
            raise self.mark_unreachable(error) from None

    def json(
        self, path: str, shape: type[T], body: Document | None = None, headers: Headers | None = None
    ) -> T:
        """Call `path`, and return its JSON response as the type `shape`."""
        return self.parse_json(path, self.call(path, body, headers), shape)

    def parse_json(self, path: str, response: HttpResponse, shape: type[T]) -> T:
        """Return a response's JSON as the type `shape`. Raise unless its status is 200."""
        if response.status != 200:
            raise self.status_error(path, response)
        try:
            document = json.loads(response.text)
        except (ValueError, RecursionError):
            raise self.error(f"the server's {path} did not answer with JSON", response.text) from None
        return self.convert(path, document, shape)

    def convert(self, path: str, document: object, shape: type[T]) -> T:
        """Convert decoded JSON from `path` to the type `shape`, or raise if it does not fit."""
        try:
            return msgspec.convert(document, shape)
        except msgspec.ValidationError as error:
            raise self.error(
                f"the server's {path} answered in a form that kvconform does not know", str(error)
            ) from None

    def status_error(self, path: str, response: HttpResponse) -> EngineError:
        """Return the error for a response with an unexpected status."""
        advice = f". Put the API key in {API_KEY_VARIABLE}" if response.status in (401, 403) else ""
        return self.error(f"the server's {path} answered {response.status}{advice}", response.text)

    def _oversize_error(self, path: str) -> EngineError:
        return self.error(
            f"the server's {path} answered with over {limits.ANSWER_BYTES:,} bytes, "
            "which is kvconform's limit"
        )

    def is_up(self, path: str) -> bool:
        """Return whether `path` answers 200. A failure does not mark the server as unreachable."""
        try:
            return self._send(path, None, {}, 2).status == 200
        except _FAILED_EXCHANGE:
            return False

    def metrics(self) -> Metrics:
        """Return the server's Prometheus metrics, which are empty if it does not serve /metrics."""
        response = self.call("/metrics")
        return Metrics.parse(response.text if response.status == 200 else "")

    def _send(self, path: str, body: Document | None, headers: Headers, timeout_s: float) -> HttpResponse:
        """Send a request with a timeout for the whole exchange.

        It runs in a thread, since the timeout of requests is for each read, and a trickle of bytes never hits
        it.
        """
        response: Future[HttpResponse] = Future()

        def exchange() -> None:
            try:
                response.set_result(self._exchange(path, body, headers, timeout_s))
            except Exception as error:
                response.set_exception(error)

        threading.Thread(target=exchange, daemon=True).start()
        return response.result(timeout_s)

    def _exchange(self, path: str, body: Document | None, headers: Headers, timeout_s: float) -> HttpResponse:
        deadline, content = time.monotonic() + timeout_s, bytearray()
        # Each call opens a new connection, since a server may close a kept one just as it is reused.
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
                verify=str(self.ca_bundle) if self.ca_bundle else True,
            )
            with response:
                for part in response.iter_content(2**16):
                    content += part
                    if time.monotonic() > deadline:
                        raise TimeoutError
                    if len(content) > limits.ANSWER_BYTES:
                        raise self._oversize_error(path)
        return HttpResponse(response.status_code, content.decode(errors="replace"))
