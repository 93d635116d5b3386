"""What a server tells of a file, and of the files in a folder."""

from datetime import datetime
from typing import Any, NamedTuple

_VERSIONS = ("ETag", "etag", "generation", "md5Hash", "LastModified", "last_modified", "mtime", "created")


class Stat(NamedTuple):
    size: int | None  # None if a web server does not say
    version: str = ""  # what changes when the file does; empty if the server tells nothing of the kind
    is_folder: bool = False
    has_ranges: bool = True  # whether ranges of the file's own bytes can be had

    @classmethod
    def of(cls, info: dict[str, Any]) -> "Stat":
        """From what fsspec tells of a file, which it may spell in one way in a listing and in another alone."""
        if info["type"] == "directory":
            return FOLDER
        version = next((info[key] for key in _VERSIONS if info.get(key)), "")
        return cls(int(info["size"]), str(version.timestamp() if isinstance(version, datetime) else version))


FOLDER = Stat(None, is_folder=True)


def listed(deep: bool, fs: Any, path: str) -> list[tuple[str, Stat]]:
    """Some tools mark a folder with an empty file, whose name ends in a slash."""
    infos = fs.find(path, detail=True).values() if deep else fs.ls(path, detail=True)
    start = f"{path.strip('/')}/".lstrip("/")
    named = ((info["name"].lstrip("/"), info) for info in infos)
    return [(name.removeprefix(start), Stat.of(info)) for name, info in named if name.startswith(start)]
