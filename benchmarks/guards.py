"""The processor time that --link-secret and --link-tls add: `python -m benchmarks.guards`.

Both ends of a link over loopback are in this process, so a figure is the sum of the two.
"""

import time
from collections import defaultdict
from statistics import median

import grpc
import uvloop

from radixmesh.links import dial, listen
from radixmesh.settings import Settings
from tests.support.ports import free_ports

FRAME = bytes(4096)
TRIPS, ROUNDS = 500, 21
SECRET = "only for this benchmark"
GUARDS = {
    "none": Settings(),
    "secret": Settings(link_secret=SECRET),
    "TLS": Settings(link_secret=SECRET, link_tls=True),
}


def register(server: grpc.aio.Server) -> None:
    async def frames(incoming, context) -> None:
        async for frame in incoming:
            await context.write(frame)

    async def call(request, context) -> bytes:
        return request

    methods = {
        "Frames": grpc.stream_stream_rpc_method_handler(frames),
        "Call": grpc.unary_unary_rpc_method_handler(call),
    }
    server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler("Echo", methods)])


async def microseconds(settings: Settings) -> tuple[float, float]:
    """For a frame one way, and for a whole call such as the tokenizer's."""
    address = f"127.0.0.1:{free_ports(1)[0]}"
    async with listen(address, register, settings), dial(address, settings) as channel:
        await (call := channel.unary_unary("/Echo/Call"))(FRAME)
        link = channel.stream_stream("/Echo/Frames")()
        began = time.process_time()
        for _ in range(TRIPS):
            await link.write(FRAME)
            await link.read()
        middle = time.process_time()
        for _ in range(TRIPS):
            await call(FRAME)
        ended = time.process_time()
        await link.done_writing()
        await link.code()
    return 5e5 * (middle - began) / TRIPS, 1e6 * (ended - middle) / TRIPS


async def main() -> None:
    rounds = defaultdict(list)
    for _ in range(ROUNDS):
        for name, settings in GUARDS.items():
            rounds[name].append(await microseconds(settings))
    for name, figures in rounds.items():
        frame, call = map(median, zip(*figures, strict=True))
        print(f"{name}: {frame:.0f} µs a frame, {call:.0f} µs a call")


if __name__ == "__main__":
    uvloop.run(main())
