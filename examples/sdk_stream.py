"""Generate, stream and chat with the Python SDK: `python sdk_stream.py [GRPC_ADDRESS ...]`."""

import sys

from radixmesh import Client, RadixmeshError

with Client(sys.argv[1:] or "127.0.0.1:30001") as client:
    print(client.generate("Monday, Tuesday, Wednesday,", max_tokens=4, temperature=0).text)

    chat = [{"role": "user", "content": "What is the capital of France?"}]
    with client.stream(chat, max_tokens=16, temperature=0) as stream:
        for chunk in stream:
            print(chunk.text, end="", flush=True)
    print(f"\n{stream.result.usage.output} tokens, ended by {stream.result.finish_reason}")

    try:
        client.generate("Monday,", top_p=7)
    except RadixmeshError as error:
        print(f"{error.code}: {error}")
