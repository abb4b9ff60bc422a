"""A small fake vLLM server with switchable faults. It tests kvconform's checks, not vLLM."""

import json
import threading
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from kvconform.models.templates import chat_template
from kvconform.tokenization.rendering import Renderer
from reference import BlockPool

BLOCK, BLOCKS, CHUNK, MAX_LENGTH = 16, 40, 256, 624
LONG_OUTPUT = 100


class FakeEngine:
    def __init__(
        self, tokenizer, log, faults=(), lmcache=False, caching=True, api_key=None, names=("served",), ranks=1
    ):
        self.tokenizer, self.log, self.faults = tokenizer, log, set(faults)
        self.lmcache, self.caching, self.api_key, self.names = lmcache, caching, api_key, names
        self.lock, self.counts, self.chunks, self.calls = threading.Lock(), Counter(), set(), Counter()
        self.counts.update({"vllm:external_prefix_cache_queries": 0} if lmcache else {})
        self.ranks, self.rank, self.has_hit = ranks, 0, False
        self.by_rank = [self.counts, *(Counter() for _ in range(ranks - 1))]
        self.reset()
        self.overrides = {}
        """For each URL path, a function that takes the correct answer and returns the one to send."""
        self.bodies = []
        log.touch()

    def reset(self):
        to_front, refresh = "old freeing rule" not in self.faults, "fifo eviction" not in self.faults
        self.pools = [BlockPool(BLOCK, BLOCKS, to_front, refresh) for _ in range(self.ranks)]

    def tokens(self, prompt):
        if not isinstance(prompt, str):
            return prompt
        return [1] * ("added bos" in self.faults) + self.tokenizer.encode([prompt])[0]

    def say(self, line):
        with self.log.open("a") as log:
            print("INFO", line, file=log)

    def local_hit(self, prompt, output):
        hit = self.pools[self.rank].serve(prompt, output) if self.caching else 0
        if "cold prompt cached" in self.faults and not hit:
            return len(prompt) - 1
        if "dies after a hit" in self.faults and self.has_hit:
            return 0
        self.has_hit = self.has_hit or hit > 0
        if "overreaches" in self.faults and 0 < hit < len(prompt) - BLOCK:
            return hit + BLOCK
        return 0 if "no hits" in self.faults else max(hit - BLOCK * ("one block short" in self.faults), 0)

    def external_hit(self, prompt, local):
        prefixes = [tuple(prompt[:end]) for end in range(CHUNK, len(prompt) + 1, CHUNK)] * self.lmcache
        found = (
            sum(prefix in self.chunks for prefix in prefixes)
            * CHUNK
            * ("no external hits" not in self.faults)
        )
        self.chunks.update(prefixes[: 1 if "stores one chunk" in self.faults else None])
        skipped = local // CHUNK * CHUNK
        self.counts["lmcache_mp_lookup_requested_tokens"] += len(prefixes) * CHUNK - skipped
        self.counts["lmcache_mp_lookup_hit_tokens"] += (found - skipped) * (
            "lmcache counts nothing" not in self.faults
        )
        return found

    def complete(self, body, name):
        tokens, salt = (
            self.tokens(body["prompt"]),
            None if "ignored salt" in self.faults else body["cache_salt"],
        )
        prompt, self.counts = [(salt, tokens[0]), *tokens[1:]], self.by_rank[self.rank]
        if "drops half" in self.faults:
            prompt = prompt[: len(prompt) // 2]
        output = min(body["max_tokens"], BLOCK * (BLOCKS - 1) - len(prompt) + 1)
        local = self.local_hit(prompt, output)
        external = self.external_hit(prompt, local)
        hit = reported = min(max(local, external), len(prompt) - 1)
        if "local counted as external" in self.faults:
            local, external = 0, max(local, external)
        if "underreports" in self.faults:
            reported = hit // 2
        logged = hit + BLOCK * ("log disagrees" in self.faults)
        self.say(f"Request {name} started running, prompt: {len(prompt)}, computed: {logged}")
        wrong = ("corrupted kv" in self.faults and hit > local) or ("foreign kv" in self.faults and hit > 0)
        self.say(f"Request {name} KV checked, reused: {hit}, wrong: {int(wrong)}")
        tries = 1
        if body["stream"] and output >= LONG_OUTPUT:
            again = len(prompt) // BLOCK * BLOCK
            self.say(
                f"Request {name} preempted\nRequest {name} started running, prompt: {len(prompt)}, "
                f"computed: {again}"
            )
            wrong = "kv lost in a preemption" in self.faults
            self.say(f"Request {name} KV checked, reused: {again}, wrong: {int(wrong)}")
            self.counts["vllm:num_preemptions"] += 1
            reported = again if "preemption inflates hits" in self.faults else hit
            tries += "counters count retries" in self.faults
        counted = hit if "counts external as local" in self.faults else local
        self.counts["vllm:prefix_cache_queries"] += len(prompt) * tries * self.caching + (
            "recounts" in self.faults
        )
        self.counts["vllm:prefix_cache_hits"] += counted * tries
        self.counts["vllm:external_prefix_cache_queries"] += (len(prompt) - counted) * self.lmcache
        if "subtracts" in self.faults:
            self.counts["vllm:external_prefix_cache_queries"] -= len(prompt) + 1
        self.counts["vllm:external_prefix_cache_hits"] += (hit - counted) * (
            "vllm counts no external" not in self.faults
        )
        self.counts["vllm:request_success"] += 1 + ("other traffic" in self.faults)
        if "evicted by others" in self.faults and isinstance(body["prompt"], str):
            self.reset()
        usage = {
            "prompt_tokens": len(tokens),
            "completion_tokens": max(output - ("short outputs" in self.faults), 1),
            "prompt_tokens_details": None if "null details" in self.faults else {"cached_tokens": reported},
        }
        split = {"num_vllm_cached_tokens": local, "num_lmcache_cached_tokens": external}
        return {"usage": usage, "kv_transfer_params": {"cached_token_stats": split} if self.lmcache else None}

    def metrics(self):
        names = {"vllm:prefix_cache_queries", "vllm:prefix_cache_hits", "vllm:request_success", *self.counts}
        page = ""
        for name in sorted(names):
            page += f"# TYPE {name}_total counter\n"
            for rank, counts in enumerate(self.by_rank):
                page += f'{name}_total{{engine="{rank}"}} {counts[name]}\n'
        stated = BLOCK // 4 if "context parallel" in self.faults else BLOCK
        blocks = BLOCKS * self.ranks
        labels = f'block_size="{stated}",num_gpu_blocks="{blocks}",enable_prefix_caching="{self.caching}"'
        page += "".join(
            f'vllm:cache_config_info{{{labels},engine="{rank}"}} 1\n' for rank in range(self.ranks)
        )
        return page.replace("prefix_cache_hits", "cache_hits") if "renamed metric" in self.faults else page

    def answer(self, path, body, name):
        self.calls[path] += 1
        answer = self.right_answer(path, body, name)
        return self.overrides[path](answer) if path in self.overrides else answer

    def right_answer(self, path, body, name):
        if path == "/v1/completions":
            self.bodies.append(body)
            answer = self.complete(body, name)
            events = [{"choices": [{"text": "0"}]}] * 2 + [answer | {"choices": []}]
            stream = "".join(f"data: {json.dumps(event)}\n\n" for event in events) + "data: [DONE]\n\n"
            return stream if body["stream"] else answer
        if path == "/v1/chat/completions":
            if "drops the tools" in self.faults:
                body = body | {"tools": []}
            prompt = Renderer(chat_template(self.tokenizer)).prompt(body)
            return self.complete(body | {"prompt": prompt}, name) | {"prompt_token_ids": self.tokens(prompt)}
        if path == "/reset_prefix_cache":
            if "busy" in self.faults or ("busy at first" in self.faults and self.calls[path] == 1):
                return {"success": False}
            if "reset does nothing" not in self.faults:
                self.reset()
            return {"success": True}
        if path == "/reset_prefix_cache?reset_external=true":
            self.chunks.clear()
            return self.right_answer("/reset_prefix_cache", body, name)
        if path == "/tokenize":
            return {"tokens": self.tokens(body["prompt"])}
        if path == "/cache/clear":
            return self.chunks.clear() or {}
        memory = {"memory_used_bytes": len(self.chunks), "memory_total_bytes": 10**6}
        return {
            "/version": {"version": "0.35.0"},
            "/v1/models": {"data": [{"id": name, "max_model_len": MAX_LENGTH} for name in self.names]},
            "/metrics": self.metrics(),
            "/status": {"chunk_size": CHUNK, "storage_manager": {"l1_manager": memory}},
        }.get(path)


@contextmanager
def serving(engine, tls=None):
    """Serve the engine on loopback, and yield its URL."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            body = json.loads(self.rfile.read(int(self.headers.get("Content-Length", 0))) or "{}")
            with engine.lock:
                if self.path == "/v1/completions":
                    pin = None if "ignores pins" in engine.faults else self.headers["X-data-parallel-rank"]
                    engine.rank = int(pin) if pin else (engine.rank + 1) % engine.ranks
                answer = engine.answer(self.path, body, f"cmpl-{self.headers.get('X-Request-Id')}-0")
            status = 404 if answer is None else 200
            if (
                engine.api_key
                and self.path.startswith("/v1")
                and self.headers["Authorization"] != f"Bearer {engine.api_key}"
            ):
                status, answer = 401, {"error": f"bad key {self.headers['Authorization']}"}
            if self.path == "/v1/completions":
                time.sleep(2 if "hangs" in engine.faults else 0.05 if "slow" in engine.faults else 0)
                if "dies" in engine.faults:
                    return
                if "echoes" in engine.faults:
                    status, answer = 500, {"error": f"{self.headers['Authorization']} {body['prompt']}"}
            with suppress(ConnectionError):
                self.send_response(status)
                self.end_headers()
                for part in answer if isinstance(answer, Iterator) else [answer]:
                    self.wfile.write((part if isinstance(part, str) else json.dumps(part)).encode())

        do_POST = do_GET

        def log_message(self, *_):
            pass

    class Server(ThreadingHTTPServer):
        request_queue_size = 64

    with Server(("127.0.0.1", 0), Handler) as server:
        if tls:
            server.socket = tls.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        try:
            yield f"{'https' if tls else 'http'}://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()
