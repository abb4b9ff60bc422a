"""Fetching a tokenizer from a mirror of the hub that knows branches, but not commits."""

import hashlib
import json
import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

MODELS = {
    "team/model": ["README.md", "model.safetensors", "original/tokenizer.model", "tokenizer.json", "x.py"],
    "team/empty": ["README.md"],
}
LOCATE = """
import os, sys
from kvconform.models.locate import locate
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
    """In a process of its own, since the hub's client reads its settings when it is imported."""
    with ThreadingHTTPServer(("127.0.0.1", 0), Mirror) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        settings = {
            "HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}",
            "HF_HOME": str(tmp_path),
            "HF_HUB_CACHE": str(tmp_path / "hub"),
            "HF_HUB_DISABLE_TELEMETRY": "1",
        }

        def run(name, offline="0"):
            environment = os.environ | settings | {"HF_HUB_OFFLINE": offline}
            command = [sys.executable, "-c", LOCATE, name]
            return subprocess.run(command, env=environment, capture_output=True, text=True, check=False)

        yield run
        server.shutdown()


def test_only_the_tokenizer_is_fetched_and_it_then_serves_offline(locate):
    assert locate("team/model").stdout == "tokenizer.json\n"
    assert locate("team/model", offline="1").stdout == "tokenizer.json\n"


@pytest.mark.parametrize(
    ("name", "cause"), [("team/empty", "it has no tokenizer files"), ("team/absent", "404")]
)
def test_a_name_without_a_tokenizer_is_an_error_with_its_cause(locate, name, cause):
    message = locate(name).stderr.splitlines()[-1]
    assert f"InputError: no tokenizer: the hub did not give {name}" in message
    assert cause in message
