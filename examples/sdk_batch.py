"""Rank sentences by how likely the model finds them, on one asynchronous batch stream.

python sdk_batch.py [GRPC_ADDRESS ...]
"""

import asyncio
import sys

from radixmesh import AsyncClient

SENTENCES = ["Mat the on sat cat the.", "The cat sat on the mat.", "The cat sat on the moon."]


async def main() -> None:
    async with AsyncClient(sys.argv[1:] or "127.0.0.1:30001") as client:
        results = await client.generate_batch(SENTENCES, max_tokens=0, prompt_logprobs_start=0)
    scores = [sum(token.logprob for token in result.prompt_logprobs) for result in results]
    for score, sentence in sorted(zip(scores, SENTENCES, strict=True), reverse=True):
        print(f"{score:6.1f}  {sentence}")


asyncio.run(main())
