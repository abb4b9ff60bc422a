"""The client for kvconform's own servers sends, reads and fails like the client for any server."""

import pytest

from fake_engine import FakeEngine, serving
from kvconform.clients.http import HttpClient
from kvconform.clients.loopback import LoopbackClient
from kvconform.engines.bodies import probe_body
from kvconform.errors import EngineError
from kvconform.processes.process import LOOPBACK, reserved_port

BODY = probe_body(20) | {"cache_salt": "é\ud800", "stream": False}


def test_both_clients_send_and_read_the_same(qwen, tmp_path):
    seen = []
    for kind in (HttpClient, LoopbackClient):
        fake = FakeEngine(qwen, tmp_path / kind.__name__)
        with serving(fake) as url:
            client = kind(url, 30)
            calls = [
                ("/v1/completions", BODY, {"X-Request-Id": "first"}),
                ("/reset_prefix_cache", {}),
                ("/none",),
            ]
            answers = [client.call(*call) for call in calls]
            seen.append((answers, client.metrics(), fake.bodies, fake.log.read_text()))
    assert seen[0] == seen[1]
    assert ([answer.status for answer in answers], fake.bodies) == ([200, 200, 404], [BODY])


@pytest.mark.parametrize(
    ("fault", "message"), [("hangs", "did not answer within 0.3 s"), ("dies", "or died")]
)
def test_a_server_that_hangs_or_dies_costs_one_call(qwen, tmp_path, fault, message):
    with serving(FakeEngine(qwen, tmp_path / "log", [fault])) as url:
        client = LoopbackClient(url, 0.3 if fault == "hangs" else 30)
        with pytest.raises(EngineError, match=message):
            client.call("/v1/completions", BODY)
        with pytest.raises(EngineError, match="in an earlier check"):
            client.call("/version")


def test_a_server_that_does_not_listen_yet_is_not_up():
    with reserved_port() as port:
        assert not LoopbackClient(f"http://{LOOPBACK}:{port}", 30).is_up("/health")
