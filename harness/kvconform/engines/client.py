"""HTTP calls to a server. Nothing is ever retried: a retry would change the cache."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any
from urllib.parse import urlsplit

import requests

from kvconform.engines.metrics import Metrics
from kvconform.errors import EngineError, InputError
from kvconform.support.documents import Document

API_KEY_VARIABLE = "VLLM_API_KEY"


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


def without_secrets(text: str) -> str:
    key = os.environ.get(API_KEY_VARIABLE, "").strip()
    return text.replace(key, "[API key]") if key else text


@dataclass(frozen=True)
class Reply:
    prompt_tokens: int
    completion_tokens: int
    cached_tokens: int | None
    """None where the usage has no details, which older releases also say for no hit."""
    local_hit: int | None = None
    external_hit: int | None = None

    @classmethod
    def parse(cls, answer: Document) -> "Reply":
        try:
            usage = answer["usage"]
            split = (answer.get("kv_transfer_params") or {}).get("cached_token_stats") or {}
            return cls(
                usage["prompt_tokens"],
                usage["completion_tokens"],
                (usage.get("prompt_tokens_details") or {}).get("cached_tokens"),
                split.get("num_vllm_cached_tokens"),
                split.get("num_lmcache_cached_tokens"),
            )
        except (KeyError, TypeError, AttributeError):
            raise EngineError("a completion came back without its token counts") from None

    @property
    def hit(self) -> int:
        return self.cached_tokens or 0


class Client:
    def __init__(
        self, url: str, timeout_s: float, api_key: str | None = None, log_end: Callable[[], str] = str
    ) -> None:
        self.url = url
        self.timeout_s = timeout_s
        self.headers = {"Authorization": f"Bearer {api_key}"} if api_key else {}
        self.uses_proxies = urlsplit(url).hostname not in ("127.0.0.1", "localhost", "::1")
        self._log_end = log_end
        self._lost: str | None = None
        self._session = requests.Session()
        self._session.trust_env = self.uses_proxies

    def error(self, what: str, detail: str = "") -> EngineError:
        """Only the first line reaches a run record, so what a server said, and our address, go after it."""
        return EngineError(without_secrets(f"{what}\n{self.url}: {detail}{self._log_end()}"))

    def lose(self, cause: Exception) -> EngineError:
        """Later calls fail at once, so that a hung server costs one time limit."""
        hung = isinstance(cause, requests.Timeout | TimeoutError)
        self._lost = (
            f"the server did not answer within {self.timeout_s:g} s (--engine-timeout sets this)"
            if hung
            else "the server cannot be reached, or died"
        )
        return self.error(self._lost, str(cause))

    def call(
        self, path: str, body: Document | None = None, request_id: str | None = None
    ) -> requests.Response:
        """GET, or POST where there is a body. Any status is the caller's to judge."""
        if self._lost:
            raise EngineError(f"{self._lost}, in an earlier check")
        try:
            return self._send(path, body, {"X-Request-Id": request_id} if request_id else {}, self.timeout_s)
        except requests.RequestException as error:
            raise self.lose(error) from None

    def json(self, path: str, body: Document | None = None, request_id: str | None = None) -> Any:
        return self.parsed(path, self.call(path, body, request_id))

    def parsed(self, path: str, response: requests.Response) -> Any:
        if response.status_code != 200:
            raise self.refusal(path, response.status_code, response.text)
        try:
            return response.json()
        except ValueError:
            raise self.error(f"{path} did not answer with JSON", response.text[:300]) from None

    def refusal(self, path: str, status: int, text: str) -> EngineError:
        advice = f". Put the API key in {API_KEY_VARIABLE}" if status in (401, 403) else ""
        return self.error(f"{path} answered {status}{advice}", without_secrets(text)[:300])

    def is_up(self, path: str) -> bool:
        try:
            return self._send(path, None, {}, 2).status_code == 200
        except requests.RequestException:
            return False

    def metrics(self) -> Metrics:
        response = self.call("/metrics")
        return Metrics.parse(response.text if response.status_code == 200 else "")

    def _send(
        self, path: str, body: Document | None, headers: dict[str, str], timeout_s: float
    ) -> requests.Response:
        return self._session.request(
            "GET" if body is None else "POST",
            self.url + path,
            json=body or None,
            # A server may drop a kept connection just as we reuse it, and a request is never sent twice.
            headers=self.headers | headers | {"Connection": "close"},
            timeout=timeout_s,
            allow_redirects=False,
        )

    def close(self) -> None:
        self._session.close()
