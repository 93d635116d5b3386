"""s3fs for a role that may use only the keys below one prefix."""

from typing import Any

from s3fs import S3FileSystem


class PrefixRoleFileSystem(S3FileSystem):  # type: ignore[misc]
    """Finds out from a listing whether a key that was refused is a folder, is missing, or really is forbidden.

    A role that is limited to `prefix/*` gets 403 for the key `prefix`. A role that may not list the whole bucket can
    also get 403, and not 404, for a missing key below its prefix.
    """

    async def _info(self, path: str, *args: Any, **options: Any) -> Any:
        try:
            return await super()._info(path, *args, **options)
        except PermissionError:
            bucket, key, _ = self.split_path(path)
            first_inside = await self._first_key(bucket, f"{key}/" if key else "")
            if first_inside is None:
                raise
            if first_inside or not key:
                return {"name": self._strip_protocol(path), "size": 0, "type": "directory"}
            if await self._first_key(bucket, key) == key:
                raise
        raise FileNotFoundError(path)

    async def _cat_file(self, path: str, *args: Any, **options: Any) -> Any:
        try:
            return await super()._cat_file(path, *args, **options)
        except PermissionError:
            bucket, key, _ = self.split_path(path)
            if await self._first_key(bucket, key) in (key, None):
                raise
        raise FileNotFoundError(path)

    async def _first_key(self, bucket: str, prefix: str) -> str | None:
        """The first key that begins with `prefix`, "" if there is none, or None if the listing is refused."""
        try:
            listing = await self._call_s3("list_objects_v2", self.kwargs, Bucket=bucket, Prefix=prefix, MaxKeys=1)
        except PermissionError:
            return None
        return next((str(item["Key"]) for item in listing.get("Contents", [])), "")
