"""Chat requests are rendered and hit on real vLLM as kvconform predicts. Installs engines."""

import json
import re

import pytest

from kvconform.support.directories import BUILT_IN_CASES
from samples import write_case, write_rows
from test_gateway_logs import LOGS, STATED
from test_request_fields import ANTHROPIC, ASKED, IMAGES, LATER, REFERENCE, TOOLS, picture, shown
from test_text_sources import LOG, say

RELEASES = ["0.22.1", "0.35.0"]


@pytest.mark.parametrize("vllm", RELEASES)
def test_real_conversations_render_and_hit_as_predicted(run_suite, tmp_path, tau_bench, vllm):
    write_case(tmp_path, "tau", {"kind": "trace", "api": "chat", "source": {"file": str(tau_bench)}})
    result = run_suite(f"--vllm={vllm}", "-k", "tau and not server_tokenizes", "-m", "live", "--no-skips")
    assert (result.status, "344 of 344" in result.output) == (0, True), result.output
    case = result.record["cases"]["qwen30-trace-tau"]
    assert (len(case["rendering"]["hashes"]), case["rendering"]["departures"]) == (344, [])


@pytest.mark.parametrize("api", ["chat", "messages"])
@pytest.mark.parametrize("vllm", RELEASES)
def test_what_vllm_does_to_a_request_before_the_template(run_suite, tmp_path, vllm, api):
    def turn(arguments, **more):
        call = {"id": "c", "type": "function", "function": {"name": "look", "arguments": arguments}}
        asked = {"role": "assistant", "content": None, "tool_calls": [call]} | more
        return [
            {"role": "user", "content": "Go."},
            asked,
            {"role": "tool", "tool_call_id": "c", "content": "Done."},
        ]

    schema = {"properties": {"z": {"type": "string"}, "a": {"type": "integer"}}, "type": "object"}
    parts = [{"type": "text", "text": "one"}, {"type": "text", "text": "two"}]
    bodies = [
        {
            "messages": turn('{"z":"\\u00e9"}'),
            "tools": [{"function": {"parameters": schema, "name": "look"}, "type": "function"}],
        },
        {"messages": turn("")},
        {"messages": turn("{}", reasoning="Hm.")},
        {"messages": [{"role": "user", "content": parts}]},
        {"messages": turn("{}")[:1], "chat_template_kwargs": {"enable_thinking": False}},
    ]
    write_rows(tmp_path / "log.jsonl", [body | {"model": "m", "max_tokens": 3} for body in bodies])
    write_case(tmp_path, "odd", {"kind": "trace", "api": api, "source": {"file": "../log.jsonl"}})
    result = run_suite(f"--vllm={vllm}", "-k", "odd and not salts", "-m", "live", "--no-skips")
    assert result.status == 0, result.output


def served(run_suite, *more):
    """Check that the server renders and hits as kvconform predicts, and return the cases' records."""
    checks = "renders_as or token_counts or hits_equal or salts_isolate_in_every"
    result = run_suite("--vllm=0.36.0", "-k", checks, "-m", "live", "--no-skips", *more)
    assert result.status == 0, result.output
    return result.record["cases"]


def test_the_tricky_logs_hit_as_stated(run_suite, tmp_path):
    for name in STATED:
        api = {"proxy": "messages", "respo": "responses", "token": "completions", "vllm-": "completions"}
        keys = {"api": api.get(name[:5], "chat"), "source": {"file": str(LOGS / name)}}
        write_case(tmp_path, name.partition(".")[0], {"kind": "trace"} | keys)
    cases = served(run_suite)
    for name, (_, _, hits) in STATED.items():
        assert hits in (None, sum(cases[f"qwen30-trace-{name.partition('.')[0]}"]["hits"]["observed"]))


@pytest.mark.parametrize(
    "flags",
    [
        [],
        [
            *(
                "--exclude-tools-when-tool-choice-none",
                "--enable-auto-tool-choice",
                "--tool-call-parser=hermes",
            ),
            *(
                "--reasoning-effort-map",
                {"low": "none"},
                "--default-chat-template-kwargs",
                {"enable_thinking": False},
            ),
            "--enable-lora",
        ],
    ],
    ids=["defaults", "flags"],
)
def test_each_field_that_changes_a_prompt_is_rendered_as_the_server_does(run_suite, tmp_path, flags):
    anywhere = [
        *(ASKED | {"reasoning_effort": effort} for effort in ("none", "low", "high")),
        ASKED | {"messages": LATER},
        *(ASKED | TOOLS | {"tool_choice": choice} for choice in ("none", "auto")),
        ANTHROPIC | {"thinking": {"type": "disabled"}},
        ANTHROPIC | {"output_config": {"effort": "low"}},
        *(ASKED | more for more in ({"n": 2}, {"cache_salt": "a"}, {"model": "tuned"}) * 2),
        *LOG,
    ]
    references = [
        ASKED | {"messages": [say("user", [REFERENCE, {"type": "tool_reference", "tool_name": "c"}])]}
    ]
    truncated = [
        ASKED | {"truncate_prompt_tokens": 40, "truncation_side": side} for side in (None, "left", "right")
    ]
    billed = ASKED | {
        "messages": [say("system", "x-anthropic-billing-header: 1\nBe brief."), say("user", "Why?")]
    }
    rows = {"chat": [*references, *truncated, billed], "messages": references, "responses": []}
    for api, api_specific in rows.items():
        write_rows(tmp_path / f"{api}.jsonl", [row | {"max_tokens": 3} for row in anywhere + api_specific])
        keys = {
            "api": api,
            "source": {"file": f"../{api}.jsonl"},
            "engine": {"block_size": 16, "args": flags},
        }
        write_case(tmp_path, api, {"kind": "trace"} | keys)
    assert [case["rendering"]["departures"] for case in served(run_suite).values()] == [[]] * 3


def test_a_users_images_have_the_servers_tokens_and_hits(run_suite, tmp_path):
    pictures = [picture(0), picture(1), picture(0, 1000, 1333), picture(0), picture(0, 1000, 1333)]
    write_rows(tmp_path / "log.jsonl", [shown(one) | {"max_tokens": 2} for one in pictures])
    engine = {"block_size": 16, "max_model_len": 2048, "args": ["--limit-mm-per-prompt", {"video": 0}]}
    keys = {"model": "qwen25vl", "chat_template": str(IMAGES), "never_shared": ["images"], "engine": engine}
    write_case(tmp_path, "seen", {"kind": "trace", "api": "chat", "source": {"file": "../log.jsonl"}} | keys)
    assert served(run_suite)["qwen25vl-trace-seen"]["hits"]["observed"] == [0, 0, 0, 208, 496]


def test_a_release_that_moves_system_turns_is_blocked_and_the_location_is_named(cli, tmp_path):
    result = cli(
        "gate", "0.31.0", "0.30.0", BUILT_IN_CASES / "qwen3chat/system-turns.yaml", "--out", tmp_path
    )
    cause = (
        r"Cause: .* rendered differently, first request 0 at token \d+, at the end of message 1 \(system\)"
    )
    assert (result.status, bool(re.search(cause, result.out))) == (1, True), result.out
    assert "parcel" not in "".join(path.read_text() for path in tmp_path.glob("*.json")) + result.out
    assert json.loads((tmp_path / "old.json").read_text())["verdict"] == "PASSED"
