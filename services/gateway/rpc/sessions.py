"""The gRPC service Sessions."""

from radixmesh.services.gateway.sessions import history, manage
from radixmesh.services.gateway.sessions.records import Records
from radixmesh.services.gateway.tenants import caller
from radixmesh.stored.v1.records_pb2 import Record, Session
from radixmesh.v1 import sessions_pb2 as pb


class Sessions:
    def __init__(self, records: Records) -> None:
        self._records = records

    async def Create(self, request: pb.CreateSessionRequest, _: object) -> pb.Session:
        seconds = request.ttl_seconds if request.HasField("ttl_seconds") else None
        params = "id", "ttl_seconds"
        return _describe(await manage.create(self._records, request.id, seconds, Session(), params))

    async def Get(self, request: pb.GetSessionRequest, _: object) -> pb.Session:
        return _describe(await self._read(request.id))

    async def Fork(self, request: pb.ForkSessionRequest, _: object) -> pb.Session:
        source = await self._read(request.id)
        count = request.turn if request.HasField("turn") else None
        copy = manage.first_turns(source.session, count)
        given = request.HasField("ttl_seconds")
        seconds = request.ttl_seconds if given else self._records.life(source)
        params = "new_id", "ttl_seconds"
        return _describe(await manage.create(self._records, request.new_id, seconds, copy, params))

    async def Delete(self, request: pb.DeleteSessionRequest, _: object) -> pb.DeleteSessionResponse:
        existed = await self._records.delete("session", caller().name, request.id, "id")
        return pb.DeleteSessionResponse(existed=existed)

    async def _read(self, id: str) -> Record:
        return (await self._records.get("session", caller().name, id, "id"))[0]


def _describe(record: Record) -> pb.Session:
    nodes = history.lineage(record.session, history.latest(record.session))
    return pb.Session(
        id=record.id,
        turn=len(nodes),
        turns=[node.turn for node in nodes],
        ttl_seconds=record.ttl_seconds,
        created_at=record.created_at,
    )
