"""Replays a run of routed_traffic.py to a real router, and prints its choices as JSON.

It runs as `python real_routers.py ROUTER STEPS [FLAG...]` with the routers' Python, in a network namespace.
"""

import asyncio
import fcntl
import json
import socket
import struct
import subprocess
import sys
from pathlib import Path

TARGETS, BLOCK = 4, 16
_SET_INTERFACE_FLAGS, _UP = 0x8914, 1


def token_ids(step):
    tokens = []
    for token, end in step["prompt"]:
        tokens += [token] * (end - len(tokens))
    return tokens


async def ask_dynamo(steps):
    """Ask for each choice, and then reserve the recorded target, so that a tie does not part the two runs."""
    import msgpack
    import zmq
    from dynamo._core import SelectionService

    service, context = SelectionService(indexer_threads=1), zmq.Context()
    publishers = [context.socket(zmq.XPUB) for _ in range(TARGETS)]
    for number, publisher in enumerate(publishers):
        address = f"tcp://127.0.0.1:{publisher.bind_to_random_port('tcp://127.0.0.1')}"
        worker = {"worker_id": number, "endpoint": "http://127.0.0.1:1", "block_size": BLOCK}
        await service.upsert_worker(worker | {"kv_events_endpoint": address})
        publisher.recv()
    batches, choices = [0] * TARGETS, []

    def stored(hashes, parent, tokens):
        fields = {"block_hashes": hashes, "parent_block_hash": parent, "token_ids": tokens}
        return fields | {"type": "BlockStored", "block_size": BLOCK, "lora_id": None, "medium": "GPU"}

    async def publish(target, events):
        """Publish a batch that ends with a block of its own, and wait until the index has that block."""
        sentinel = 1 + sum(batches)
        payload = msgpack.packb([0.0, [*events, stored([sentinel], None, [sentinel] * BLOCK)], 0])
        publishers[target].send_multipart([b"", batches[target].to_bytes(8, "big"), payload])
        batches[target] += 1
        while True:
            scores = await service.overlap_scores({"token_ids": [sentinel] * BLOCK})
            if any(worker["device_blocks"] for worker in scores["workers"]):
                return

    for step in steps:
        name, target = str(step["request"]), step["target"]
        if step["kind"] == "first token":
            await service.prefill_complete(name)
        elif step["kind"] == "end":
            await service.free_reservation(name)
        else:
            tokens = token_ids(step)
            choices.append((await service.select({"token_ids": tokens}))["worker_id"])
            await service.select_and_reserve(
                {"token_ids": tokens, "selection_id": name, "allowed_worker_ids": [target]}
            )
            new_tokens = tokens[BLOCK * step["hit"] :][: BLOCK * len(step["stored"])]
            events = [
                stored(step["stored"], step["parent"], new_tokens),
                {"type": "BlockRemoved", "block_hashes": step["removed"], "medium": "GPU"},
            ]
            await publish(target, [event for event in events if event["block_hashes"]])
    service.shutdown()
    return choices


async def ask_vllm_router(steps):
    """Send each request to workers that answer only when the recorded run ends the request."""
    from aiohttp import ClientError, ClientSession, TCPConnector, web

    arrivals = asyncio.Queue()

    async def complete(request):
        await request.read()
        may_answer = asyncio.Event()
        arrivals.put_nowait(
            (f"http://127.0.0.1:{request.transport.get_extra_info('sockname')[1]}", may_answer)
        )
        await may_answer.wait()
        return web.json_response({})

    async def health(_):
        return web.Response()

    application = web.Application(client_max_size=2**26)
    application.add_routes([web.post("/v1/completions", complete), web.get("/health", health)])
    await (runner := web.AppRunner(application)).setup()
    ports = range(8001, 8001 + TARGETS)
    for port in ports:
        await web.TCPSite(runner, "127.0.0.1", port).start()
    flags = ["--host", "127.0.0.1", "--port", "8000", "--log-level", "error", *sys.argv[3:]]
    flags += ["--worker-urls", *(f"http://127.0.0.1:{port}" for port in ports)]
    process = subprocess.Popen([sys.executable, "-m", "vllm_router.launch_router", *flags], stdout=sys.stderr)
    try:
        async with ClientSession("http://127.0.0.1:8000", connector=TCPConnector(limit=0)) as client:

            async def workers():
                while process.poll() is None:
                    try:
                        return (await (await client.get("/workers")).json())["workers"]
                    except ClientError:
                        await asyncio.sleep(0.1)
                raise RuntimeError("vllm-router has exited")

            async def post(step):
                await (
                    await client.post("/v1/completions", json={"model": "m", "prompt": token_ids(step)})
                ).read()

            # The router breaks ties by the order of its own list.
            urls, waiting, choices = [worker["url"] for worker in await workers()], {}, []
            for step in steps:
                if step["kind"] == "send":
                    reply = asyncio.create_task(post(step))
                    url, may_answer = await asyncio.wait_for(arrivals.get(), 60)
                    waiting[step["request"]] = reply, may_answer
                    choices.append(urls.index(url))
                elif step["kind"] == "end":
                    reply, may_answer = waiting.pop(step["request"])
                    may_answer.set()
                    await reply
                    while sum(worker["load"] for worker in await workers()) > len(waiting):
                        await asyncio.sleep(0)
            return choices
    finally:
        process.kill()
        process.wait()
        await runner.cleanup()


if __name__ == "__main__":
    with socket.socket() as handle:
        fcntl.ioctl(handle, _SET_INTERFACE_FLAGS, struct.pack("16sH22x", b"lo", _UP))
    ask = {"dynamo": ask_dynamo, "cache_aware": ask_vllm_router}[sys.argv[1]]
    print(json.dumps(asyncio.run(ask(json.loads(Path(sys.argv[2]).read_text())))))
