"""A request's kv_transfer_params reach the engine, without what could name code, a file or a host."""

import json

import numpy as np
import pytest

from kvconform.cases.downloads import TraceAccess
from kvconform.cases.loading import load_cases
from kvconform.cases.shrunk_files import ShrunkCase, write_shrunk_case
from kvconform.cases.transfer_params import FIELD, params_of
from kvconform.cases.workload import load_workload
from kvconform.engines.plan import plan_arrays
from kvconform.traces.replies import with_token_paths
from kvconform.weightless.simulation.plan import TrafficPlan
from loads import write_load
from samples import write_case
from test_wrong_engines import EXTERNAL

CAP = {"max_offload_tokens": 512}


def workload_of(path):
    return load_workload(load_cases([path])[0], TraceAccess((), False))


def from_a_log(folder, *params, load=None, **keys):
    rows = [{"prompt": "a b c " * 100, "max_tokens": 2, FIELD: one} for one in params]
    (folder / "log.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return write_load(folder, load, source={"file": str(folder / "log.jsonl")}, **keys)


def sent(trace):
    return [params_of(trace, index).get(FIELD) for index in range(len(trace))]


pytestmark = pytest.mark.filterwarnings("ignore::kvconform.errors.InputWarning")


@pytest.mark.parametrize(
    ("logged", "expected", "is_noted"),
    [
        (CAP, CAP, False),
        ({"kv_load_tiers": [{"medium": "CPU"}], "lmcache.skip_save": True}, "unchanged", False),
        (CAP | {"path": "/etc/passwd", "hook": "os.system"}, CAP, True),
        ({"nested": {"module": "evil.code", "size": 3}}, {"nested": {"size": 3}}, True),
        (CAP | {"do_remote_prefill": True, "remote_host": "10.0.0.1", "remote_port": 5600}, CAP, False),
        ({"remote_kv_source": {"port": 1}, "disagg_spec": {"receiver_init_port": 2}}, None, False),
    ],
)
def test_only_safe_values_are_sent(tmp_path, logged, expected, is_noted):
    workload = workload_of(from_a_log(tmp_path, logged, None))
    assert sent(workload.trace) == [logged if expected == "unchanged" else expected, None]
    assert (bool(workload.notes), "passwd" in str(workload.notes)) == (is_noted, False)


def test_tags_keep_tenants_apart_without_their_names(tmp_path):
    tags = [{"lmcache.tag.user": name} for name in ("alice", "../bob", "alice")]
    first, second, third = sent(workload_of(from_a_log(tmp_path, *tags)).trace)
    assert (first == third, first == second, second["lmcache.tag.user"].isdigit()) == (True, False, True)


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        ({"window": {"skip": 1}}, [CAP]),
        ({"load": {"scale": 2}}, [None, None, CAP, CAP]),
        ({"synthesize": {"num_requests": 4}}, [None, None, CAP, CAP]),
    ],
)
def test_each_request_keeps_its_own_through_every_step_of_a_case(tmp_path, keys, expected):
    assert sorted(sent(workload_of(from_a_log(tmp_path, None, CAP, **keys)).trace), key=bool) == expected


def test_a_simulated_request_gets_them_and_a_shrunk_case_keeps_them(tmp_path):
    path = from_a_log(tmp_path, None, CAP, load={})
    (case,), trace = load_cases([path]), workload_of(path).trace
    np.savez(tmp_path / "plan.npz", **plan_arrays(with_token_paths(trace, False)))
    assert list(map(TrafficPlan(tmp_path / "plan.npz", 0).transfer_params, range(2))) == [{}, CAP]
    shrunk = write_shrunk_case(tmp_path, ShrunkCase(trace, case.deployment), case, "A test.", None)
    assert sent(workload_of(shrunk).trace) == [None, CAP]


def test_a_server_gets_them_beside_its_connectors_and_no_estimate_is_assumed(gate, tmp_path):
    rows = [{"input_length": 530, "output_length": 2, "hash_ids": [1] * 3, FIELD: CAP}] * 2
    write_case(
        tmp_path, "capped", {"kind": "trace", "lmcache": {}, "source": {"block_size": 256, "requests": rows}}
    )
    result = gate("-k", EXTERNAL + " or token_counts", lmcache=True)
    received = [body[FIELD] for body in result.fake.bodies if isinstance(body.get("prompt"), str)]
    assert received == [CAP | {"cached_token_stats": True}] * 2
    assert (result.checks("skipped"), "requests have kv_transfer_params" in result.output) == (
        {EXTERNAL},
        True,
    )
