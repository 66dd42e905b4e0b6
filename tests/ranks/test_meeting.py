"""What ranks must agree on, without their processes."""

import asyncio
from types import SimpleNamespace

import pytest
import torch

from radixmesh.errors import StartupError
from radixmesh.mesh.v1.ranks_pb2 import Word
from radixmesh.ranks import Seat
from radixmesh.services.worker.ranks import joining
from radixmesh.services.worker.ranks.meeting import Meeting
from radixmesh.settings import Settings


def meet(settings, facts, address):
    async def attend(rank):
        meeting = Meeting(Seat.of(settings, rank), settings, facts[rank])
        async with meeting.attend(address, Word(store_port=7 - rank)) as answer:
            await (asyncio.sleep(0) if rank else asyncio.Future())
            return answer.store_port

    async def main():
        host = asyncio.create_task(attend(0))
        try:
            return await attend(1)
        finally:
            host.cancel()
            await asyncio.wait([host])

    return asyncio.run(main())


@pytest.mark.timeout(60)
def test_gpus_that_would_order_rows_differently_are_refused(tmp_path, monkeypatch):
    (tmp_path / "config.json").write_text("{}")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)

    def meet_with(*processors, **flags):
        settings, facts = Settings(str(tmp_path), tp_size=2, **flags), []
        for count in processors:
            gpu = SimpleNamespace(major=9, minor=0, multi_processor_count=count)
            monkeypatch.setattr(torch.cuda, "get_device_properties", lambda gpu=gpu: gpu)
            facts.append(joining.facts(settings))
        return meet(settings, facts, f"unix:{tmp_path}/m")

    assert meet_with(132, 132) == meet_with(132, 114, attention_backend="torch") == 7
    with pytest.raises(StartupError, match=r"ranks differ in the kind .* 132 SMs on rank 0.* 114"):
        meet_with(132, 114)
