"""radixmesh.v1alpha.Admin."""

from radixmesh.services.gateway.directory import Directory
from radixmesh.v1alpha import admin_pb2 as pb


class Admin:
    def __init__(self, directory: Directory) -> None:
        self._directory = directory

    async def GetStatus(self, request: pb.GetStatusRequest, context: object) -> pb.Status:
        return await self._directory.status()

    async def Drain(self, request: pb.DrainRequest, context: object) -> pb.Status:
        return await self._directory.drain(request.replica, True)

    async def Undrain(self, request: pb.DrainRequest, context: object) -> pb.Status:
        return await self._directory.drain(request.replica, False)
