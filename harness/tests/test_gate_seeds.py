"""`gate` on loads, with the toy core: how many seeds it runs, and how it finds a cause."""

from contextlib import contextmanager

import pytest
from msgspec.structs import replace as changed

from kvconform.gating.runs import SideRunner
from kvconform.measuring.recording import case_record
from kvconform.measuring.servers import ServerManager
from kvconform.measuring.simulated import SimulatedEvidence
from kvconform.records.record import CheckRecord
from kvconform.records.storage import load_record
from loads import AGENTS, LOAD_CHECKS, write_load
from records import record_of
from toy_core import toy_load, toy_target

CASE = "qwen30-trace-busy"
SMALL_CACHE = "--new-arg=--num-gpu-blocks-override=60"
COMPOSE = """\
services:
  vllm: {{image: "vllm/vllm-openai:v0.36.0", command: qwen30, scale: 2}}
  router: {{image: lmcache/lmstack-router, command: --routing-logic {}}}
"""


@pytest.fixture
def gate(cli, tmp_path, monkeypatch):
    """Return a function that runs `gate`, and gives its result and each side's number of seeds.

    Both sides are the toy core. Keyword arguments are settings of the core for the release "2".
    """
    settings = {}

    @contextmanager
    def start_simulator(servers, case, flags=()):
        toy = settings if servers._suite.choice.vllm == "2" else {}
        yield toy_target(servers._suite.as_served(case.deployment, flags), case.load, **toy)

    def record(runner, side):
        if hasattr(side, "record"):
            return side.record
        suite, cases = runner.suite(side), {}
        for case in suite.cases:
            with start_simulator(ServerManager(suite, tmp_path), case) as target:
                evidence = SimulatedEvidence(suite.prepared(case, tmp_path), target)
                evidence.observe(suite.repeats_of(case))
            cases[case.id] = case_record(evidence)
        checks = [CheckRecord(name, case, "passed", "", True, True) for name in LOAD_CHECKS for case in cases]
        return changed(record_of(cases), checks=checks)

    def run(*arguments, sides=("1", "2"), **new):
        settings.update(new)
        result = cli("gate", *sides, *arguments)
        records = (load_record(tmp_path / f"kvconform-results/{side}.json") for side in ("old", "new"))
        return result, [len(record.cases[CASE].load.runs) for record in records]

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(
        SideRunner, "records", lambda runner, *sides, on_first=None: [record(runner, side) for side in sides]
    )
    monkeypatch.setattr(ServerManager, "start_simulator", start_simulator)
    write_load(tmp_path, {"users": 8}, engine={"num_blocks": 9000})
    return run


def test_identical_sides_take_one_seed(gate):
    result, seeds = gate()
    assert (result.status, seeds) == (0, [1, 1])


def test_a_clear_loss_stops_early_and_has_its_cause(gate):
    result, seeds = gate(SMALL_CACHE)
    assert (result.status, seeds[0] == seeds[1], 3 <= seeds[0] <= 5) == (1, True, True), result.out
    assert "Cause: --num-gpu-blocks-override changed from 9000 to 60." in result.out
    assert "Fix: add --num-gpu-blocks-override 9000." in result.out


def test_a_pass_takes_four_seeds_whatever_the_budget(gate):
    result, seeds = gate("--seed-budget=0", most_running=5)
    assert (result.status, seeds) == (0, [4, 4]), result.out


def test_repeats_fixes_the_number_of_seeds(gate):
    assert gate(SMALL_CACHE, "--repeats=2")[1] == [2, 2]


@pytest.mark.parametrize(
    ("fault", "expected"),
    [("crashes", "seed 2: vLLM died"), ("leaks", "seed 2: KV cache blocks leaked: engine 0 held")],
)
def test_a_fault_in_a_further_seed_blocks(gate, fault, expected):
    result, _ = gate(most_running=5, faults=(fault,), faulty_from_seed=2)
    assert (result.status, expected in result.out) == (1, True), result.out


def test_a_record_with_one_seed_is_a_baseline_for_a_later_loss(gate, tmp_path):
    gate("--run-record=baseline.json")
    result, seeds = gate(SMALL_CACHE, sides=("baseline.json", "2"))
    assert (result.status, seeds[0], seeds[1] >= 3) == (1, 1, True), result.out


def test_a_change_of_routing_is_found_as_the_cause(gate, tmp_path):
    for name in ("session", "roundrobin"):
        (tmp_path / f"{name}.yaml").write_text(COMPOSE.format(name))
    write_load(tmp_path, {"users": 7}, source=AGENTS | {"sessions": 14}, engine={"config": "../session.yaml"})
    result, _ = gate(sides=("session.yaml", "roundrobin.yaml"))
    assert (result.status, "Cause: the routing changed from session to round_robin." in result.out) == (
        1,
        True,
    )
    assert "Fix: change the routing back to session." in result.out


def test_gpu_time_grows_with_the_tokens_and_not_with_the_replicas(tmp_path):
    def run(blocks, replicas):
        load = {"users": 8, "routing": "session", "replicas": replicas}
        case = write_load(tmp_path, load, source=AGENTS | {"prefix_tokens": 0}, engine={"num_blocks": blocks})
        return case_record(toy_load(case)).load.runs[0]

    one, four, small = run(9000, 1), run(9000, 4), run(60, 1)
    assert (four.prefill_tokens, four.gpu_work_seconds) == (
        one.prefill_tokens,
        pytest.approx(one.gpu_work_seconds),
    )
    assert (
        four.gpu_seconds > 1.3 * one.gpu_seconds,
        small.gpu_work_seconds > 1.2 * one.gpu_work_seconds,
    ) == (True, True)
