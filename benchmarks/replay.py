"""How late the replay client sends, at 50 streaming requests a second with 10,000-token prompts."""

import asyncio
import json
import multiprocessing
import socket
import time

import numpy as np
from aiohttp import web

from kvconform import generate_prompts
from kvconform.clients.http import HttpClient
from kvconform.engines.vllm.streams import OutgoingRequest, replay
from kvconform.measuring.latency import latency_metrics
from kvconform.traces.trace import Request, build_trace

RATE, SECONDS, PROMPT_TOKENS, OUTPUT_TOKENS, TOKEN_S = 50, 20, 10_000, 128, 0.01


def serve_stub(listener: socket.socket) -> None:
    arrivals = []

    async def complete(request: web.Request) -> web.StreamResponse:
        await request.read()
        arrivals.append(time.perf_counter())
        response = web.StreamResponse()
        await response.prepare(request)
        for _ in range(OUTPUT_TOKENS):
            await asyncio.sleep(TOKEN_S)
            await response.write(b'data: {"id": "cmpl-0", "choices": [{"index": 0, "text": " word"}]}\n\n')
        usage = {"prompt_tokens": PROMPT_TOKENS, "completion_tokens": OUTPUT_TOKENS}
        await response.write(
            f"data: {json.dumps({'choices': [], 'usage': usage})}\n\ndata: [DONE]\n\n".encode()
        )
        return response

    async def report(_: web.Request) -> web.Response:
        return web.json_response(arrivals)

    app = web.Application()
    app.add_routes([web.post("/v1/completions", complete), web.get("/arrivals", report)])
    web.run_app(app, sock=listener, print=None)


def main() -> None:
    due = [index / RATE for index in range(RATE * SECONDS)]
    trace = build_trace([Request(at, PROMPT_TOKENS, OUTPUT_TOKENS) for at in due], 512)
    listener = socket.create_server(("127.0.0.1", 0))
    stub = multiprocessing.Process(target=serve_stub, args=(listener,), daemon=True)
    stub.start()
    bodies = [{"prompt": prompt, "max_tokens": OUTPUT_TOKENS} for prompt in generate_prompts(trace, "qwen30")]
    client = HttpClient(f"http://127.0.0.1:{listener.getsockname()[1]}", 30)
    requests = [OutgoingRequest(body, {}) for body in bodies]
    metrics = latency_metrics(replay(client, requests, due, len(due)), 1, True)
    drift = np.array(client.json("/arrivals", list[float])) - due
    stub.terminate()
    print(f"{len(due)} requests at {RATE} a second. Sent late, in ms: {metrics.late_ms}")
    behind = 1000 * np.percentile(drift - drift.min(), 99)
    print(f"As the stub saw it, behind the most punctual request: p99 {behind:.1f} ms")


if __name__ == "__main__":
    main()
