import hashlib
import threading
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler
from pathlib import Path

import pytest
from jsonschema import Draft202012Validator

from kvconform import InputError
from kvconform.cases.downloads import TraceAccess
from kvconform.cases.keys import FixedKeys
from kvconform.cases.loading import load_cases
from kvconform.cases.workload import load_workload
from kvconform.errors import UnavailableError
from kvconform.support.directories import SCHEMAS
from kvconform.support.documents import read_json
from samples import CHAT, CHURN, TRICKY, contents, write_case

TYPED = "model: qwen30\nkind: fixed\ninput_tokens: 40\noutput_tokens: 4\nrequests: 5\nper_gpu_rate: 100\n"
ALIASES = "a0: &a0 [1, 1]\n" + "".join(f"a{n}: &a{n} [{f'*a{n - 1}, ' * 9}1]\n" for n in range(1, 12))
RECORDED = {"kind": "trace", "source": {"file": str(CHURN), "block_size": 16}}


def workload_of(tmp_path, spec, access=None, **more):
    return load_workload(load_cases([write_case(tmp_path, "c", spec, **more)])[0], access or TraceAccess())


@pytest.mark.parametrize("path", sorted(SCHEMAS.iterdir()), ids=lambda path: path.name)
def test_schemas_are_valid(path):
    assert not list(Draft202012Validator(Draft202012Validator.META_SCHEMA).iter_errors(read_json(path)))


def test_a_matrix_gives_ids_in_one_order_whatever_the_files(tmp_path):
    cases = load_cases(
        [
            write_case(
                tmp_path, "chat", CHAT, matrix={"tp": [1, 2], "prefix_caching": [False], "block_size": [32]}
            )
        ]
    )
    assert [case.id for case in cases] == [f"qwen30-trace-chat-block32-cachingoff-tp{tp}" for tp in (1, 2)]
    assert (cases[1].deployment.tp, cases[1].deployment.block_size, cases[1].deployment.prefix_caching) == (
        2,
        32,
        False,
    )


@pytest.mark.parametrize(
    "text",
    ["\ufeff" + TYPED, TYPED.replace("\n", "\r\n"), TYPED.replace("40", "40.0"), f"---\n# note\n{TYPED}\n\n"],
    ids=["bom", "crlf", "float", "comments"],
)
def test_a_case_file_as_people_save_it(tmp_path, text):
    (tmp_path / "c.yaml").write_bytes(text.encode())
    (case,) = load_cases([tmp_path])
    assert (case.profile.name, case.requests) == ("qwen30", FixedKeys(40, 4, 5, 100))


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (
            TYPED.replace("input_tokens", "input_token"),
            "unknown key 'input_token'. Did you mean 'input_tokens'?",
        ),
        (TYPED + "engine: {blocksize: 4}", "engine: unknown key 'blocksize'"),
        (TYPED.replace("requests: 5\n", ""), "requests is required"),
        (TYPED + "requests: 6", 'line 7: not valid YAML: found duplicate key "requests"'),
        (TYPED + "\ttp: 2", "line 7: not valid YAML"),
        (TYPED.replace("100", ".inf"), "per_gpu_rate: inf is not a finite number"),
        (TYPED.replace("40", "0"), "input_tokens: 0 is less than the minimum"),
        (TYPED.replace("40", "40960"), "over the model's length of 40960"),
        (TYPED.replace("qwen30", "qwen3"), "unknown model profile 'qwen3'. Did you mean"),
        (TYPED + "version: 2\nnovel: 1", "version: this kvconform reads 1, not 2"),
        (TYPED + "window: {requests: 2}", "window: belongs to trace cases only"),
        (TYPED + "matrix: {requests: [1]}", "matrix.requests: also given outside"),
        (
            TYPED + f"matrix: {{tp: {list(range(1, 41))}, block_size: {list(range(1, 41))}}}",
            "1,600 cases, over the limit",
        ),
        (TYPED + ALIASES, "expands past the limit"),
        (TYPED + "a: " + "[" * 500 + "]" * 500, "depth"),
        (TYPED + "#" * 2**20, "over the limit of 1,048,576 characters"),
        (
            "model: qwen30\nkind: trace\nsource: {generator: chat, sesions: 2}",
            "source: unknown key 'sesions'",
        ),
        ("model: qwen30\nkind: trace\nsource: {generator: chat, turns: 9999999}", "over the limit"),
        ("model: qwen30\nkind: trace\nsource: {}", "source: needs exactly one of"),
        (
            "model: qwen30\nkind: trace\nsource: {url: 'https://example.org/t.jsonl'}",
            "'sha256' is a required",
        ),
        ("model: qwen30\nkind: trace\nsource: {file: absent.jsonl}", "absent.jsonl: No such file"),
        ("", "the file is empty"),
    ],
    ids=lambda value: value.replace("qwen3", "") if 0 < len(value) < 65 and "\n" not in value else "",
)
def test_a_bad_case_file_gets_one_message_and_no_output(cli, tmp_path, text, cause):
    (tmp_path / "bad.yaml").write_text(text)
    status, out, err = cli("materialize", "case", tmp_path / "bad.yaml", "--output-root", tmp_path / "out")
    assert (status, out, err.count("\n"), (tmp_path / "out").exists()) == (2, "", 1, False)
    assert "bad.yaml" in err
    assert cause in err


@pytest.mark.parametrize(
    ("line", "problem"),
    [
        (
            'version: "1"',
            "version: it is a number in quotes, which makes it text, but must be 1. Remove the quotes.",
        ),
        (
            'tp: "2"',
            "tp: it is a number in quotes, which makes it text, but must be a whole number. "
            "Remove the quotes.",
        ),
        (
            'kv_events: "true"',
            "kv_events: it is a boolean in quotes, which makes it text, but must be a boolean "
            "(true or false). Remove the quotes.",
        ),
        ('tp: "2.5"', "tp: it is text, but must be a whole number."),
        ("description: 7", "description: it is a whole number, but must be text. Put it in quotes."),
        (
            "routing: pined",
            "routing: its value is not allowed. It must be one of balancer, pinned. Did you mean 'pinned'?",
        ),
        ("tp: 2000", "tp: 2,000 is greater than the maximum of 1,024."),
        ("description: ''", "description: it has 0 characters, but must have at least 1 character."),
        (
            "never_shared: [adapters, adapters]",
            "never_shared: the list has the same item more than once. Remove the repeats.",
        ),
        ("scheduler_log: {file: a}", "scheduler_log: 'vllm' is a required key, and it is missing. Add it."),
        (
            "aborts: [running]\nlmcache: {}",
            "the key 'aborts' needs the key 'concurrency' too. Add 'concurrency', or remove 'aborts'.",
        ),
    ],
    ids=[
        *("quoted const", "quoted number", "quoted boolean", "wrong even without quotes", "needs quotes"),
        *("enum", "maximum", "minLength", "uniqueItems", "required", "dependentRequired"),
    ],
)
def test_a_schema_violation_says_what_is_wrong_in_plain_words(tmp_path, line, problem):
    (path := tmp_path / "bad.yaml").write_text(TYPED + line)
    with pytest.raises(InputError) as refusal:
        load_cases([path])
    assert str(refusal.value) == f"{path}: {problem}"


@pytest.mark.parametrize(
    ("line", "key"),
    [
        ("version: s3cret", "version"),
        ("tp: s3cret", "tp"),
        ("routing: s3cret", "routing"),
        ("name: s3cret and more", "name"),
        ("engine: [s3cret]", "engine"),
        ("description: {text: s3cret}", "description"),
        ("matrix: {block_size: [s3cret]}", "matrix.block_size.0"),
        (f"lmcache: {{args: [{'s3cret, ' * 21}]}}", "lmcache.args"),
    ],
    ids=["const", "type", "enum", "pattern", "in a list", "in a mapping", "nested", "maxItems"],
)
def test_a_schema_violation_names_the_key_but_never_quotes_a_text_value(tmp_path, line, key):
    """A text value could be a secret or a prompt."""
    (path := tmp_path / "bad.yaml").write_text(TYPED + line)
    with pytest.raises(InputError) as refusal:
        load_cases([path])
    assert str(refusal.value).startswith(f"{path}: {key}: ")
    assert "s3cret" not in str(refusal.value)


def test_cases_in_a_linked_folder_are_found_once(tmp_path):
    (tmp_path / "elsewhere").mkdir()
    cases = write_case(tmp_path, "near", CHAT).parent
    (cases / "linked").symlink_to(write_case(tmp_path / "elsewhere", "far", CHAT).parent)
    (cases / "loop").symlink_to(cases)
    assert {case.id for case in load_cases([cases])} == {"qwen30-trace-near", "qwen30-trace-far"}
    (cases / "broken").symlink_to("absent")
    with pytest.raises(InputError, match="broken: this link leads nowhere"):
        load_cases([cases])


def test_a_folder_of_cases_that_cannot_be_read_is_an_error(tmp_path, monkeypatch):
    (locked := write_case(tmp_path, "near", CHAT).with_name("locked")).mkdir()
    listing = Path.iterdir

    def iterdir(path):  # CI may run as root, which ignores file permissions.
        if path == locked:
            raise PermissionError(13, "Permission denied")
        return listing(path)

    monkeypatch.setattr(Path, "iterdir", iterdir)
    with pytest.raises(InputError, match="locked: Permission denied"):
        load_cases([locked.parent])


def test_two_cases_cannot_have_one_id(tmp_path):
    write_case(tmp_path, "a", CHAT)
    with pytest.raises(InputError, match="is also that of"):
        load_cases([write_case(tmp_path, "b", CHAT | {"name": "a"}).parent])


def test_window_output_override_and_length_policy(tmp_path):
    window = {"start_s": 0.2, "end_s": 5, "skip": 1, "requests": 4}
    whole = workload_of(tmp_path, RECORDED, window=window)
    assert (whole.source_indices, whole.trace.input_lengths.tolist()[:2]) == ([3, 4, 5, 6], [640, 320])
    short = {"window": window, "output_tokens": 10, "engine": {"max_model_len": 649}}
    with pytest.raises(InputError, match=r"over the model's length of 649 tokens, the first being request 3"):
        workload_of(tmp_path, RECORDED, **short)
    kept = workload_of(tmp_path, RECORDED, **short, over_length="drop")
    assert kept.dropped == (whole.trace.input_lengths >= 640).sum() == 4 - len(kept.trace)
    assert set(kept.trace.output_lengths) == {10}
    with pytest.raises(InputError, match="window: it holds 600 requests, fewer than 601"):
        workload_of(tmp_path, RECORDED, window={"requests": 601})


@pytest.mark.parametrize("generator", ["chat", "agent", "boundary", "churn"])
def test_generators_follow_their_seed(tmp_path, generator):
    first, again, other = (
        contents(workload_of(tmp_path, CHAT, source={"generator": generator, "seed": seed}).trace)
        for seed in (1, 1, 2)
    )
    assert first == again != other


def test_a_pinned_url_is_fetched_only_when_asked_and_only_if_it_matches(tmp_path, monkeypatch):
    monkeypatch.setenv("KVCONFORM_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with HTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=TRICKY)) as server:
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        pinned = hashlib.sha256((TRICKY / "wide-ids.jsonl").read_bytes()).hexdigest()

        def load(access, name="wide-ids", sha256=pinned):
            source = {
                "url": f"http://127.0.0.1:{server.server_port}/{name}.jsonl",
                "sha256": sha256,
                "block_size": 16,
            }
            return len(workload_of(tmp_path, CHAT, access, source=source).trace)

        with pytest.raises(UnavailableError, match="--download, or --trace-dir"):
            load(TraceAccess())
        for access in (TraceAccess(download=True), TraceAccess((TRICKY,))):
            with pytest.raises(InputError, match="checksum mismatch"):
                load(access, sha256="a" * 64)
        with pytest.raises(InputError, match="404"):
            load(TraceAccess(download=True), name="absent")
        assert not list(tmp_path.glob("cache/traces/*/*"))
        assert load(TraceAccess((TRICKY,))) == load(TraceAccess(download=True)) == 4
        server.shutdown()
    assert load(TraceAccess()) == 4
