"""API keys: whose a call is, and whether it may be made. HTTP and gRPC share this."""

import asyncio
import hashlib
import logging
from pathlib import Path

from radixmesh.errors import StartupError
from radixmesh.services.gateway.access import Access
from radixmesh.services.gateway.errors import ApiError, Reason
from radixmesh.services.gateway.tenants import EVERYONE, Tenant, set_caller
from radixmesh.services.gateway.tenants_file import read_tenants
from radixmesh.settings import Settings

log = logging.getLogger(__name__)

_STRANGER = Tenant("")
_WATCH_SECONDS = 1.0


class Keys:
    def __init__(self, settings: Settings) -> None:
        self.required = bool(settings.api_key or settings.tenants_file)
        self._own = {settings.api_key: EVERYONE} if settings.api_key else {}
        self._path = Path(settings.tenants_file).expanduser() if settings.tenants_file else None
        self._version = self._stamp()
        self._tenants = self._read()

    def admit(self, access: Access, authorization: str) -> None:
        """Name the caller for the rest of this task, or raise."""
        if access is Access.OPEN:
            set_caller(_STRANGER)
            return
        scheme, _, key = authorization.strip().partition(" ")
        if scheme.lower() != "bearer":
            message = "this server needs an API key: send `Authorization: Bearer KEY`"
            raise ApiError(Reason.INVALID_API_KEY, message)
        if (tenant := self._tenants.get(_digest(key.strip()))) is None:
            raise ApiError(Reason.INVALID_API_KEY, "this server does not know the API key")
        if access is not Access.TENANT and not tenant.admin:
            message = "this needs the server's --api-key, or the key of a tenant with `admin: true`"
            raise ApiError(Reason.PERMISSION_DENIED, message)
        set_caller(tenant)

    async def watch(self) -> None:
        """Follow changes of the file, until cancelled."""
        while True:
            await asyncio.sleep(_WATCH_SECONDS)
            if (version := self._stamp()) != self._version:
                self._version = version
                try:
                    self._tenants = await asyncio.to_thread(self._read)
                    log.info("read %s again", self._path)
                except StartupError as error:
                    log.error("keeping the keys from before: %s", error)

    def _stamp(self) -> object:
        try:
            status = self._path and self._path.stat()
        except OSError:
            return None
        return status and (status.st_ino, status.st_ctime_ns, status.st_size)

    def _read(self) -> dict[bytes, Tenant]:
        listed = read_tenants(self._path) if self._path else {}
        if listed.keys() & self._own.keys():
            raise StartupError(f"{self._path} gives a tenant the key of --api-key")
        return {_digest(key): tenant for key, tenant in (listed | self._own).items()}


def _digest(key: str) -> bytes:
    """Looking up a digest takes no longer for a guess that is nearly right."""
    return hashlib.sha256(key.encode(errors="replace")).digest()
