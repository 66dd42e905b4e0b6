"""SGLang's /open_session, /close_session and `session_params`."""

import secrets
from typing import Any

import msgspec
from aiohttp import web

from radixmesh.services.gateway.draft import Draft
from radixmesh.services.gateway.http import io
from radixmesh.services.gateway.http.schema import Schema
from radixmesh.services.gateway.sessions import manage
from radixmesh.services.gateway.sessions.records import Records
from radixmesh.services.gateway.sessions.turn import Branch, SessionTurn
from radixmesh.services.gateway.tenants import caller
from radixmesh.stored.v1.records_pb2 import Session


class OpenBody(msgspec.Struct):
    capacity_of_str_len: int | None = None
    """SGLang demands it, and limits nothing by it."""
    session_id: str | None = None
    streaming: bool | None = None
    timeout: float | None = None


class CloseBody(msgspec.Struct):
    session_id: str


class SessionParams(Branch, kw_only=True):
    id: str


_OPEN = Schema(OpenBody)
_CLOSE = Schema(CloseBody)
_PARAMS = Schema(SessionParams, {"replace": (False,), "share_history": (False,)})


def routes(records: Records) -> io.Routes:
    async def open_session(request: web.BaseRequest) -> web.StreamResponse:
        body = _OPEN.parse(await io.read_object(request))
        session, params = Session(branching=not body.streaming), ("session_id", "timeout")
        record = await manage.create(records, body.session_id or "", body.timeout, session, params)
        return io.json_response(record.id)

    async def close_session(request: web.BaseRequest) -> web.StreamResponse:
        body = _CLOSE.parse(await io.read_object(request))
        await records.delete("session", caller().name, body.session_id, "session_id")
        return web.Response()

    return {
        "/open_session": {"POST": open_session, "GET": open_session},
        "/close_session": {"POST": close_session, "GET": close_session},
    }


def join(draft: Draft, session_params: dict[str, Any] | None) -> None:
    """Make a complete draft a turn, which its request id names."""
    if session_params:
        params = _PARAMS.parse(session_params, "session_params.")
        draft.request_id = draft.request_id or secrets.token_hex(16)
        draft.turn = SessionTurn(draft, params.id, draft.request_id, branch=params)
