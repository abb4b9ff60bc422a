"""Chat on real vLLM. Installs engines."""

import json
import re
from pathlib import Path

import pytest

from kvconform.support.places import BUILT_IN_CASES
from samples import write_case, write_rows

RELEASES = ["0.22.1", "0.35.0"]


@pytest.fixture
def tau_bench(pytestconfig):
    for folder in pytestconfig.option.trace_dir:
        if (path := Path(folder, "airline.jsonl")).exists():
            return path.absolute()
    pytest.skip("tau-bench's airline.jsonl is not on this machine. Give --trace-dir with its folder.")


@pytest.mark.parametrize("vllm", RELEASES)
def test_real_conversations_render_and_hit_as_we_say(run_suite, tmp_path, tau_bench, vllm):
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


def test_a_release_that_moves_system_turns_is_blocked_with_the_place(cli, tmp_path):
    result = cli(
        "gate", "0.31.0", "0.30.0", BUILT_IN_CASES / "qwen3chat/system-turns.yaml", "--out", tmp_path
    )
    cause = (
        r"Cause on .* rendered differently, first request 0 at token \d+, at the end of message 1 \(system\)"
    )
    assert (result.status, bool(re.search(cause, result.out))) == (1, True), result.out
    assert "parcel" not in "".join(path.read_text() for path in tmp_path.glob("*.json")) + result.out
    assert json.loads((tmp_path / "old.json").read_text())["verdict"] == "PASSED"
