"""A chat template that runs or grows without end is refused, however it is rendered."""

import resource
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from kvconform import InputError
from kvconform.models.templates import ChatTemplate
from kvconform.tokenization.rendering import Renderer
from samples import TRICKY

ENDLESS = TRICKY / "limits/endless.jinja"
BODY = {"messages": [{"role": "user", "content": "Why?"}]}
DOUBLING = "{% set a = namespace(s='x') %}{% for _ in range(99) %}{% set a.s = a.s ~ a.s %}{% endfor %}"
BRANCHING = "{% macro f(n) %}{% if n %}{{ f(n - 1) }}{{ f(n - 1) }}{% endif %}{% endmacro %}{{ f(60) }}"


@pytest.fixture
def lower_limits(monkeypatch):
    def lower(cause):
        """Lower only the limit that is to be reached, so that a slow machine reaches the same one."""
        if cause == "CPU time":
            monkeypatch.setattr("kvconform.support.limits.TEMPLATE_SECONDS", 0.1)
        else:
            monkeypatch.setattr("kvconform.support.limits.TEMPLATE_BYTES", 2**26)

    assert render("{{ messages[0].content }}") == "Why?"
    return lower


def render(source):
    return Renderer(ChatTemplate(source, {}, "custom.jinja")).prompt(BODY)


def test_the_command_refuses_it_even_where_bad_rows_are_skipped(cli):
    log = TRICKY / "logs/tracing/twin.jsonl"
    result = cli(
        "estimate", "-i", log, "--tokenizer=qwen3chat", "--chat-template", ENDLESS, "--skip-bad-rows"
    )
    assert result.status == 2
    assert "endless.jinja: the chat template is over the limit of 3 s of CPU time" in result.err


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        (ENDLESS.read_text(), "CPU time"),
        (BRANCHING, "CPU time"),
        ("{{ 9 ** (9 ** 9) }}", "CPU time"),
        (DOUBLING, "memory"),
        ("{{ 'x' * 10 ** 10 }}", "memory"),
        ("{{ messages[0].content | center(10 ** 10) }}", "memory"),
    ],
    ids=["loops", "macros", "a power", "doubling", "a product", "padding"],
)
def test_it_is_stopped_and_the_process_is_left_as_it_was(lower_limits, source, cause):
    lower_limits(cause)
    before = resource.getrlimit(resource.RLIMIT_AS)
    with pytest.raises(InputError, match=f"custom.jinja: the chat template is over the limit of .* {cause}"):
        render(source)
    assert (resource.getrlimit(resource.RLIMIT_AS), signal.getitimer(signal.ITIMER_VIRTUAL)) == (
        before,
        (0, 0),
    )


@pytest.mark.parametrize(("source", "cause"), [(BRANCHING, "CPU time"), (DOUBLING, "memory")], ids=range(2))
def test_it_is_stopped_in_another_thread_and_beside_one(lower_limits, source, cause):
    lower_limits(cause)
    with ThreadPoolExecutor(1) as pool:
        with pytest.raises(InputError, match=cause):
            pool.submit(render, source).result()
        assert threading.active_count() > 1
        with pytest.raises(InputError, match=cause):
            render(source)


def test_endless_recursion_is_refused(cli, tmp_path):
    (path := tmp_path / "custom.jinja").write_text("{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}")
    result = cli(
        "estimate", "-i", TRICKY / "logs/tracing/twin.jsonl", "--tokenizer=qwen3chat", "--chat-template", path
    )
    assert (result.status, "calls itself without end" in result.err) == (2, True)
