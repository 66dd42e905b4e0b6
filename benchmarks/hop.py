"""What one message on a link costs: `python -m benchmarks.hop`.

A second process echoes frames over a Unix socket, and a hop is half of a round trip. A bare socket
shows how much of that is the waking of a process.
"""

import asyncio
import multiprocessing
import tempfile
import time
from collections.abc import Awaitable, Callable
from multiprocessing.synchronize import Event
from statistics import median

import grpc
import uvloop

from radixmesh.links import dial, listen

FRAME = bytes(256)


async def echo(folder: str, ready: Event) -> None:
    async def over_socket(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        while frame := await reader.read(len(FRAME)):
            writer.write(frame)

    async def over_grpc(frames, context) -> None:
        async for frame in frames:
            await context.write(frame)

    methods = {"Echo": grpc.stream_stream_rpc_method_handler(over_grpc)}
    handlers = [grpc.method_handlers_generic_handler("Hop", methods)]
    async with (
        await asyncio.start_unix_server(over_socket, f"{folder}/socket"),
        listen(f"unix:{folder}/grpc", lambda server: server.add_generic_rpc_handlers(handlers)),
    ):
        ready.set()
        await asyncio.Future()


def serve(folder: str, ready: Event) -> None:
    uvloop.run(echo(folder, ready))


async def hop_ms(round_trip: Callable[[], Awaitable[object]], pause: float) -> float:
    times = []
    for _ in range(200):
        await asyncio.sleep(pause)
        began = time.perf_counter()
        await round_trip()
        times.append(time.perf_counter() - began)
    return 500 * median(times)


async def measure(folder: str) -> None:
    reader, writer = await asyncio.open_unix_connection(f"{folder}/socket")

    async def over_socket() -> None:
        writer.write(FRAME)
        await reader.readexactly(len(FRAME))

    async with dial(f"unix:{folder}/grpc") as channel:
        call = channel.stream_stream("/Hop/Echo")()
        for name, trip in {
            "gRPC": lambda: asyncio.gather(call.read(), call.write(FRAME)),
            "bare socket": over_socket,
        }.items():
            busy, idle = await hop_ms(trip, 0), await hop_ms(trip, 0.005)
            print(f"{name}: {busy:.2f} ms back to back, {idle:.2f} ms after 5 ms of sleep")


def main() -> None:
    context = multiprocessing.get_context("spawn")
    with tempfile.TemporaryDirectory() as folder:
        ready = context.Event()
        context.Process(target=serve, args=(folder, ready), daemon=True).start()
        if not ready.wait(30):
            raise SystemExit("the echoing process did not start")
        uvloop.run(measure(folder))


if __name__ == "__main__":
    main()
