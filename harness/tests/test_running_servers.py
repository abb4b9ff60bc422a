"""A healthy server passes however it is set up, and an odd one gets a message and no traceback."""

import itertools
import json
import ssl
import time

import pytest
import trustme

import fake_engine
from fake_engine import FakeEngine, serving
from samples import CHAT, FIXED, write_case
from test_wrong_engines import TIERS

COMPLETIONS = "/v1/completions"


@pytest.fixture(autouse=True)
def _cases(tmp_path):
    write_case(tmp_path, "chat", CHAT, latency={"speedup": 1000})


def test_the_size_that_hits_come_in_is_observed_and_not_read_from_the_label(gate):
    result = gate(faults=["context parallel"])
    case = result.record["cases"]["qwen30-trace-chat"]
    assert (result.status, case["geometry"]["block_size"]) == (0, 16), result.output
    assert "reports blocks of 4 tokens, but its hits come in steps of 16" in case["deployment"]["notes"][0]


@pytest.mark.parametrize("eviction", [{"trigger_watermark": 0.95}, {"eviction_policy": "noop"}], ids=str)
def test_lmcache_is_waited_for_by_its_own_watermark(gate, tmp_path, eviction):
    write_case(tmp_path, "tiers", TIERS)
    memory = {"memory_used_bytes": 90, "memory_total_bytes": 100}
    storage = {"storage_manager": {"l1_manager": memory, "l1_eviction_controller": eviction}}
    result = gate("-k", "external_hits", lmcache=True, overrides={"/status": lambda status: status | storage})
    assert result.status == 0, result.output


@pytest.mark.parametrize(("fault", "outcome"), [("busy at first", "passed"), ("busy", "skipped")])
def test_a_refused_reset_means_busy_and_not_broken(gate, fault, outcome):
    result = gate("--allow-reset", faults=[fault])
    assert (result.status, "test_reset_empties_the_cache" in result.checks(outcome)) == (0, True), (
        result.output
    )


def test_a_reset_reply_is_described_and_never_quoted(gate):
    result = gate("--allow-reset", overrides={"/reset_prefix_cache": lambda _: {"by": "admin@internal"}})
    assert (result.status, "internal" in json.dumps(result.record)) == (0, False)


@pytest.mark.parametrize("variable", ["REQUESTS_CA_BUNDLE", "SSL_CERT_FILE"])
def test_a_private_ca_serves_plain_requests_and_streams_on_loopback(
    qwen, run_suite, tmp_path, monkeypatch, variable
):
    authority, tls = trustme.CA(), ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    authority.issue_cert("127.0.0.1").configure_cert(tls)
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    for name in ("REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE", "SSL_CERT_FILE"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    with serving(FakeEngine(qwen, tmp_path / "fake.log"), tls) as url:
        assert "certificate is not trusted" in run_suite("--vllm-url", url).output
        monkeypatch.setenv(variable, str(tmp_path / "ca.pem"))
        result = run_suite("--vllm-url", url, "-m", "live")
    assert (result.status, "test_replay_completes" in result.checks("passed")) == (0, True), result.output


@pytest.mark.parametrize(("blocks", "most_tokens"), [(40, 4_000), (2000, 200)])
def test_probes_are_light_on_real_weights_and_come_after_the_cases(gate, monkeypatch, blocks, most_tokens):
    monkeypatch.setattr(fake_engine, "BLOCKS", blocks)
    monkeypatch.setattr(fake_engine, "MAX_LENGTH", 16 * (blocks - 1))
    result = gate("--allow-reset", "-k", "hits_equal or behaviours")
    last_of_case = max(at for at, body in enumerate(result.fake.bodies) if isinstance(body["prompt"], str))
    probes = result.fake.bodies[last_of_case + 1 :]
    assert (result.status, max(body["max_tokens"] for body in probes) <= 16) == (0, True)
    assert 0 < sum(len(body["prompt"]) for body in probes) < most_tokens


def in_replies(change):
    return {COMPLETIONS: lambda answer: answer if isinstance(answer, str) else change(answer)}


def in_streams(change):
    return {COMPLETIONS: lambda answer: change(answer) if isinstance(answer, str) else answer}


def without_end(text, pause_s=0.1):
    return lambda _: (time.sleep(pause_s) or text for _ in itertools.count())


def usage(**fields):
    return in_replies(lambda answer: {"usage": answer["usage"] | fields})


UNKNOWN_FORM, TOO_SLOW = "a form that kvconform does not know", "did not answer within 2 s"
ODD = {
    "text for a count": (usage(prompt_tokens_details={"cached_tokens": "16"}), UNKNOWN_FORM),
    "negative count": (usage(prompt_tokens=-1), UNKNOWN_FORM),
    "a list": (in_replies(lambda _: []), UNKNOWN_FORM),
    "deep": (in_replies(lambda _: "[" * 100_000), "did not answer with JSON"),
    "trickle": (in_replies(without_end(" ")), TOO_SLOW),
    "no models": ({"/v1/models": lambda _: {"data": None}}, UNKNOWN_FORM),
    "no version": ({"/version": lambda _: {"version": 3}}, UNKNOWN_FORM),
    "no tokens": ({"/tokenize": lambda _: {}}, UNKNOWN_FORM),
    "NaN metric": (
        {"/metrics": lambda page: page + "vllm:num_preemptions_total NaN\n"},
        "not a finite number",
    ),
    "no blocks": (
        {"/metrics": lambda page: page.replace('size="16"', 'size="0"')},
        "does not report its block size, number of blocks and max_model_len",
    ),
    "null event": (in_streams(lambda text: "data: null\n\n" + text), "not a JSON object"),
    "long line": (in_streams(lambda _: "data: " + "x" * 2**23), "too long"),
    "keep-alive": (in_streams(without_end(": alive\n\n")), TOO_SLOW),
    "endless tokens": (in_streams(without_end('data: {"choices": [1]}\n\n', 0)), "went on far past"),
}


@pytest.mark.parametrize("name", ODD)
def test_an_odd_answer_is_inconclusive_with_its_cause(gate, name):
    overrides, cause = ODD[name]
    result = gate("--engine-timeout", 2, overrides=overrides)
    assert (result.status, cause in result.output, "INCONCLUSIVE" in result.output) == (2, True, True), (
        result.output
    )
    assert "traceback" not in result.output.lower()


@pytest.mark.parametrize("option", ["--engine-timeout=1e308", "--replay-speedup=1e-300"])
def test_a_time_past_the_limit_is_refused(gate, tmp_path, option):
    write_case(tmp_path, "short", FIXED)
    result = gate(option)
    assert (result.status, "1,000,000" in result.output) == (2, True), result.output
