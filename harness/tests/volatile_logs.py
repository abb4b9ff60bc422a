"""Logs whose prompts have volatile parts, made from clean conversations, and the same logs once fixed."""

import json
import random
import re
import uuid
from datetime import datetime, timedelta

from kvconform.tokenization.conversations import tool_conversations

START = datetime(2026, 3, 1, 9)


def generated_calls(sessions=6, turns=4):
    """Return (session, body, reply) for each request of generated conversations, in order of time."""
    entries = sorted(tool_conversations(0, sessions, turns), key=lambda entry: entry.time)
    return [(entry.session, entry.text.body, entry.text.reply) for entry in entries]


def tau_bench_calls(path):
    """Return the same for tau-bench's conversations, which take their turns round robin."""
    calls = []
    for session, row in enumerate(map(json.loads, path.read_text().splitlines())):
        ends = [at for at, message in enumerate(row["messages"]) if message["role"] == "assistant"]
        for turn, end in enumerate(ends):
            body = {"messages": row["messages"][:end], "tools": row["tools"]}
            calls.append((session + turn, session, body, row["messages"][end]))
    return [call[1:] for call in sorted(calls, key=lambda call: call[:2])]


def write_log(path, calls, *changes, names_sessions=True):
    """Write the calls as a proxy's log. Each change takes a request's number, its session and its body."""
    with path.open("w") as file:
        for number, (session, body, reply) in enumerate(calls):
            for change in changes:
                body = change(number, session, body)
            row = {
                "timestamp": 1_790_000_000 + number,
                "request": {"model": "m", **body},
                "response": {"choices": [{"message": reply}]},
            }
            print(json.dumps(row | ({"session_id": f"s{session}"} if names_sessions else {})), file=file)
    return path


def write_weka(path, models):
    """Write a trace of hashes that sends one prompt of 1,024 tokens to each of these models in turn."""
    request = {"type": "n", "in": 1024, "out": 1, "hash_ids": list(range(16))}
    requests = [request | {"t": at, "model": model} for at, model in enumerate(models)]
    path.write_text(json.dumps({"block_size": 64, "requests": requests}))
    return path


def with_system(body, change):
    system, *rest = body["messages"]
    return body | {"messages": [system | {"content": change(system["content"])}, *rest]}


def with_messages(body, role, change):
    return body | {"messages": [change(one) if one["role"] == role else one for one in body["messages"]]}


def stamp_each_turn(number, session, body):
    time = (START + timedelta(seconds=37 * number)).isoformat()
    return with_system(body, lambda text: f"Current time: {time}Z\n{text}")


def stamp_each_session(number, session, body):
    time = (START + timedelta(hours=7.3 * session)).strftime("%A, %B %d, %Y at %I:%M %p")
    return with_system(body, lambda text: f"Today is {time}.\n{text}")


def without_the_stamp(number, session, body):
    """Do what the fix for either timestamp says."""
    return with_system(body, lambda text: re.sub(r"\A(Current time: |Today is ).*?(\.?\n)", r"\1\2", text))


def shuffle_tools(number, session, body):
    """Shuffle the tools in a fifth of the turns."""
    rng = random.Random(number)
    return body | {"tools": rng.sample(body["tools"], len(body["tools"]))} if rng.random() < 0.2 else body


def sort_tools(number, session, body):
    return body | {"tools": sorted(body["tools"], key=lambda tool: tool["function"]["name"])}


def request_id(number, session, body):
    value = uuid.UUID(int=random.Random(number).getrandbits(128))
    return with_system(body, lambda text: f"Request {value}. {text}")


def user_name(number, session, body):
    names = ["Ada Moreno", "Bo", "Chidi Okafor", "Dana Weiss", "Emeka", "Farah Haddad"]
    return with_system(body, lambda text: f"You are talking to {names[session % 6]} today. {text}")


def shuffle_keys(number, session, body):
    def shuffled(value):
        if not isinstance(value, dict):
            return value
        return {key: shuffled(value[key]) for key in random.Random(number).sample(list(value), len(value))}

    return body | {"tools": list(map(shuffled, body["tools"]))}


def clear_old_results(number, session, body):
    *earlier, last = body["messages"]
    cleared = with_messages({"messages": earlier}, "tool", lambda one: one | {"content": "cleared"})
    return body | {"messages": [*cleared["messages"], last]}


def keep_the_last_messages(number, session, body):
    system, *history = body["messages"]
    return body | {"messages": [system, *history[-6:]]}


def fewer_tools(number, session, body):
    return body | {"tools": body["tools"][number % 3 :]}


def with_reasoning(calls):
    """Return the calls with reasoning in every reply, which the client sends back."""

    def thinking(message):
        return message | {"reasoning": f"Let me think about {len(str(message))} things. " * 8}

    return [
        (session, with_messages(body, "assistant", thinking), thinking(reply))
        for session, body, reply in calls
    ]


def drop_reasoning(number, session, body):
    return with_messages(body, "assistant", lambda one: {key: one[key] for key in one if key != "reasoning"})
