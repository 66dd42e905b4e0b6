"""A model's files, wherever they are kept: in a folder, on a server, or encrypted in either."""

from pathlib import Path
from urllib.parse import urlsplit

from radixmesh import remote
from radixmesh.files.base import File, FileError, Folder
from radixmesh.files.local import LocalFolder

__all__ = ["File", "FileError", "Folder", "LocalFolder", "open_folder"]


def open_folder(place: str) -> Folder:
    if not remote.is_url(place := remote.whole(place)):
        return LocalFolder(Path(place).expanduser())
    if not remote.is_sound(place):
        raise FileError(remote.UNSOUND)
    if (scheme := urlsplit(place).scheme) in ("redis", "rediss"):
        from radixmesh.files.redis import RedisFolder

        return RedisFolder(place)
    from radixmesh.files.stores import HttpFolder, ObjectFolder

    return HttpFolder(place) if scheme in ("http", "https") else ObjectFolder(place)
