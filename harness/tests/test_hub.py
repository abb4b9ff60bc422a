"""Fetching a tokenizer from a mirror of the Hub that knows branches, but not commits."""

import hashlib
import json
import os
import socket
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

MODELS = {
    "org/model": ["README.md", "model.safetensors", "original/tokenizer.model", "tokenizer.json", "x.py"],
    "org/empty": ["README.md"],
}
FORBIDDEN = "org/forbidden"
LOCATE = """
import os, sys, time
from kvconform.models.locate import locate
time.sleep = lambda _: None  # The Hub's client would spend over 20 s waiting between retries.
print(*sorted(os.listdir(locate(sys.argv[1], with_code=False)[0])))
"""


def _bodies():
    for name, files in MODELS.items():
        listing = [{"type": "file", "oid": "0" * 40, "size": len(file), "path": file} for file in files]
        yield f"/api/models/{name}/revision/main", json.dumps({"id": name, "sha": "a" * 40})
        yield f"/api/models/{name}/tree/main", json.dumps(listing)
        yield from ((f"/{name}/resolve/main/{file}", file) for file in files)


class Mirror(BaseHTTPRequestHandler):
    def do_GET(self):
        body = dict(_bodies()).get(self.path.partition("?")[0], "").encode()
        if FORBIDDEN in self.path:
            self.send_response(403)
        else:
            self.send_response(200 if body else 404)
        self.send_header("X-Repo-Commit", "a" * 40)
        self.send_header("ETag", hashlib.sha256(body).hexdigest())
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    do_HEAD = do_GET


@pytest.fixture
def locate(tmp_path):
    """Return a function that runs `locate` in a new process, since the Hub's client reads settings once."""
    with ThreadingHTTPServer(("127.0.0.1", 0), Mirror) as server, socket.socket() as refusing:
        refusing.bind(("127.0.0.1", 0))  # It never listens, so every connection to it is refused.
        threading.Thread(target=server.serve_forever, daemon=True).start()
        settings = {
            "HF_HOME": str(tmp_path),
            "HF_HUB_CACHE": str(tmp_path / "hub"),
            "HF_HUB_DISABLE_TELEMETRY": "1",
            "no_proxy": "127.0.0.1",
        }

        def run(name, offline="0", is_reachable=True):
            port = server.server_port if is_reachable else refusing.getsockname()[1]
            hub = {"HF_ENDPOINT": f"http://127.0.0.1:{port}", "HF_HUB_OFFLINE": offline}
            environment = os.environ | settings | hub
            command = [sys.executable, "-c", LOCATE, name]
            return subprocess.run(command, env=environment, capture_output=True, text=True, check=False)

        yield run
        server.shutdown()


def test_only_the_tokenizer_is_fetched_and_it_then_serves_offline(locate):
    assert locate("org/model").stdout == "tokenizer.json\n"
    assert locate("org/model", offline="1").stdout == "tokenizer.json\n"


@pytest.mark.parametrize(
    ("name", "conditions", "reason", "fix"),
    [
        ("org/empty", {}, "it has no tokenizer files", "Name a model that has them, such as its base model."),
        (
            "org/absent",
            {},
            "the model was not found (HTTP 404)",
            "Check its name. If it is private, put a token that can read it in HF_TOKEN.",
        ),
        (
            FORBIDDEN,
            {},
            "access was denied (HTTP 403)",
            "Check the model's name, and put a token that can read it in HF_TOKEN. "
            "If you use a mirror (HF_ENDPOINT) or a proxy, check that it allows this model.",
        ),
        (
            "org/model",
            {"offline": "1"},
            "offline mode is on and the local Hugging Face cache does not have it",
            "Unset HF_HUB_OFFLINE and TRANSFORMERS_OFFLINE to allow the download.",
        ),
        (
            "org/model",
            {"is_reachable": False},
            "the Hub cannot be reached",
            "Check the network connection, and HTTPS_PROXY or HF_ENDPOINT if you set them.",
        ),
    ],
    ids=["no tokenizer files", "not found", "403", "offline", "no network"],
)
def test_each_hub_failure_gives_its_reason_and_its_fix(locate, name, conditions, reason, fix):
    message = locate(name, **conditions).stderr.splitlines()[-1]
    assert "None" not in message
    assert message.endswith(
        f"InputError: cannot fetch the tokenizer of {name} from the Hugging Face Hub, because {reason}. "
        f"{fix} To work without the Hub, give the folder that holds its files."
    )
