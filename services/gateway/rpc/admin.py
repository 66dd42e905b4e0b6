"""radixmesh.v1alpha.Admin."""

from radixmesh.services.gateway import profiles
from radixmesh.services.gateway.directory import Directory
from radixmesh.services.gateway.fleet import Fleet
from radixmesh.v1alpha import admin_pb2 as pb


class Admin:
    def __init__(self, directory: Directory, fleet: Fleet) -> None:
        self._directory, self._fleet = directory, fleet

    async def GetStatus(self, request: pb.GetStatusRequest, context: object) -> pb.Status:
        return await self._directory.status()

    async def Drain(self, request: pb.DrainRequest, context: object) -> pb.Status:
        return await self._directory.drain(request.replica, True)

    async def Undrain(self, request: pb.DrainRequest, context: object) -> pb.Status:
        return await self._directory.drain(request.replica, False)

    async def StartProfile(self, request: pb.StartProfileRequest, context: object) -> pb.Profiles:
        return pb.Profiles(paths=await profiles.start(self._fleet, request))

    async def StopProfile(self, request: pb.StopProfileRequest, context: object) -> pb.Profiles:
        return pb.Profiles(paths=await profiles.stop(self._fleet))
