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

_USER = Tenant("")
"""The server's own tenant, without the right to manage it."""
_WATCH_SECONDS = 1.0


class Keys:
    def __init__(self, settings: Settings) -> None:
        self._anonymous = not (settings.api_key or settings.tenants_file)
        self.required = bool(settings.admin_api_key or not self._anonymous)
        own = {settings.api_key: _USER if settings.admin_api_key else EVERYONE}
        own[settings.admin_api_key] = EVERYONE
        self._own = {key: tenant for key, tenant in own.items() if key}
        self._admin_flag = "--admin-api-key" if settings.admin_api_key else "--api-key"
        self._path = Path(settings.tenants_file).expanduser() if settings.tenants_file else None
        self._version = self._stamp()
        self._tenants = self._read()

    def admit(self, access: Access, authorization: str) -> None:
        """Name the caller for the rest of this task, or raise."""
        if access is Access.OPEN or (access is Access.METRICS and not self._path):
            set_caller(_USER)
            return
        scheme, _, key = authorization.strip().partition(" ")
        bearer = scheme.lower() == "bearer"
        tenant = self._tenants.get(_digest(key.strip())) if bearer else None
        if tenant is None and self._anonymous and access is not Access.ADMIN:
            tenant = _USER
        if tenant is None and not bearer:
            message = "this needs an API key: send `Authorization: Bearer KEY`"
            raise ApiError(Reason.INVALID_API_KEY, message)
        if tenant is None:
            raise ApiError(Reason.INVALID_API_KEY, "this server does not know the API key")
        allowed = access is Access.TENANT or (tenant is _USER and access is not Access.ADMIN)
        if not (allowed or tenant.admin):
            message = f"this needs {self._admin_flag}, or the key of a tenant with `admin: true`"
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
            raise StartupError(f"{self._path} gives a tenant --api-key or --admin-api-key")
        return {_digest(key): tenant for key, tenant in (listed | self._own).items()}


def _digest(key: str) -> bytes:
    """Looking up a digest takes no longer for a guess that is nearly right."""
    return hashlib.sha256(key.encode(errors="replace")).digest()
