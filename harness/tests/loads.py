"""Helpers that write cases under load, and run their checks without pytest."""

import inspect

from kvconform.checks import test_load
from kvconform.errors import Unsupported
from kvconform.measuring.invariants import INVARIANT_BY_LOAD_CHECK
from kvconform.measuring.violations import find_problems, first_violation
from samples import CHAT, write_case

AGENTS = {"generator": "agent", "sessions": 8, "turns": 4, "prefix_tokens": 128, "turn_tokens": 150}
LOAD_CHECKS = {name: check for name, check in vars(test_load).items() if name.startswith("test_")}


def write_load(folder, load, name="busy", /, **keys):
    stated = {} if load is None else {"load": load}
    write_case(folder, name, CHAT, **{"source": AGENTS, "snapshot": False} | stated | keys)
    return folder / "cases" / f"{name}.yaml"


def inline(*rows, block_size=16):
    """Return an inline source. Each row is (session, seconds, prompt length, output length, block ids)."""
    keys = ("session_id", "timestamp", "input_length", "output_length", "hash_ids")
    requests = [dict(zip(keys, (session, 1000 * time, *rest), strict=True)) for session, time, *rest in rows]
    return {"block_size": block_size, "requests": requests}


GROWING = inline(*((0, at, 70 + 64 * at, 2, list(range(5 + 4 * at))) for at in range(4)))
"""One conversation, whose prompts each extend the one before."""
TAKING_TURNS = inline(*((0, at, 530, 2, [at % 2] * 3) for at in range(4)), block_size=256)
"""Two prompts that alternate. A cache of 40 blocks can hold only one of them."""


def violated(*observations):
    """Return the name of each invariant that these observations violate, with its first message."""
    found = {}
    for observed in observations:
        for invariant in INVARIANT_BY_LOAD_CHECK.values():
            problems, reason = find_problems(observed, invariant)
            assert problems or not reason, reason
            found |= {invariant.__name__: problems[0]} if problems else {}
    return found


def failures(evidence, smallest=None, may_skip=()):
    """Run the checks under load, and return the name and message of each that fails.

    A check may skip only after a crash or a stall, or if `may_skip` names it.
    """

    def violation(invariant):
        if found := first_violation(evidence.observations, invariant):
            shrunk = smallest(found.observed, invariant) if smallest else ""
            return found.describe(evidence.prepared.case) + shrunk
        return None

    fixtures = {"kv_case": evidence.prepared.case, "kv_load": evidence, "kv_violation": violation}
    found = {}
    for name, check in LOAD_CHECKS.items():
        marks = [mark for mark in getattr(check, "pytestmark", ()) if mark.name == "applies_to"]
        try:
            if all(mark.args[0](evidence.prepared.case) for mark in marks):
                check(*(fixtures[one] for one in inspect.signature(check).parameters))
        except AssertionError as error:
            found[name] = str(error)
        except Unsupported:
            assert evidence.runs[-1].fault or name in may_skip
    return found
