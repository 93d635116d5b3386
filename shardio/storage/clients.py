"""fsspec file systems, set up for many small reads. Each method makes one attempt; address.py retries."""

import asyncio
import inspect
import logging
import os
import re
import tempfile
import threading
import time
import urllib.request
from collections.abc import Callable, Coroutine, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AbstractContextManager, nullcontext, suppress
from datetime import datetime
from email.utils import parsedate_to_datetime
from functools import partial
from typing import IO, Any, TypeVar

from fsspec.asyn import get_loop
from fsspec.core import url_to_fs
from fsspec.implementations.cached import CachingFileSystem

from shardio import __version__
from shardio.parallel import wait_for_io
from shardio.storage.interface import FileInfo
from shardio.storage.settings import Settings
from shardio.storage.urls import HTTP_SCHEMES, S3_SCHEMES, redact

T = TypeVar("T")
MAX_DOWNLOADS = 64  # The number of downloads that one client runs at once.
_MAX_HUB_DOWNLOADS = 16  # Each of these takes a thread.
_MAX_WHOLE_FILES = 256
_COPY_STEP = 1 << 20
_MIN_BYTES_PER_TIMEOUT = 256 << 10  # A transfer that is slower than this on average has timed out.
_VERSION_KEYS = (
    "ETag",
    "etag",
    "generation",
    "md5Hash",
    "blob_id",
    "LastModified",
    "last_modified",
    "mtime",
    "created",
)


def connect(url: str, options: Mapping[str, Any], settings: Settings) -> "Client":
    """Make the client for a URL. The user's options take precedence over ours."""
    scheme = url.partition("://")[0]
    options = {"skip_instance_cache": True, "use_listings_cache": False, **options}
    if scheme in HTTP_SCHEMES:
        return HttpClient(_http_file_system(url, options, settings), "", settings)
    fs, root = _s3_file_system(url, options, settings) if scheme in S3_SCHEMES else url_to_fs(url, **options)
    if scheme == "hf":
        return HubClient(fs, root, settings)
    # A caching file system passes for asynchronous if its source is, but does its caching in blocking methods.
    is_async = inspect.iscoroutinefunction(inspect.unwrap(fs.cat_file))
    return (AsyncClient if is_async else Client)(fs, root, settings)


def _http_file_system(url: str, options: dict[str, Any], settings: Settings) -> Any:
    from aiohttp import ClientTimeout
    from fsspec.implementations.http import HTTPFileSystem

    options["client_kwargs"] = {
        "timeout": ClientTimeout(sock_connect=settings.timeout, sock_read=settings.timeout),
        "request_class": _request_class(urllib.request.getproxies()),
        **options.get("client_kwargs", {}),
    }
    options["headers"] = {**options.get("headers", {}), "Accept-Encoding": "identity"}
    options.setdefault("encoded", "%" in url)  # Encoding a URL again could break its signature.
    return HTTPFileSystem(**options)


def _request_class(proxies: Mapping[str, str]) -> type:
    """aiohttp's class of requests, made to use the environment's proxy for each scheme.

    aiohttp's own `trust_env` would also send the logins in ~/.netrc, and refuses a proxy that is given as host:port.
    """
    from aiohttp import ClientRequest
    from yarl import URL

    class ProxiedRequest(ClientRequest):  # type: ignore[misc]
        def __init__(self, method: str, url: URL, *, proxy: URL | None = None, **options: Any) -> None:
            address = proxies.get(url.scheme)
            if proxy is None and address and not urllib.request.proxy_bypass(f"{url.host}:{url.port}"):
                proxy = URL(address if "://" in address else f"http://{address}")
            super().__init__(method, url, proxy=proxy, **options)

    return ProxiedRequest


def _s3_file_system(url: str, options: dict[str, Any], settings: Settings) -> tuple[Any, str]:
    from botocore.handlers import add_expect_header

    from shardio.storage.s3 import PrefixRoleFileSystem

    options = {**options.pop(url.partition("://")[0], {}), **options}  # fsspec also takes options under the scheme.
    options["config_kwargs"] = {
        "connect_timeout": settings.timeout,
        "read_timeout": settings.timeout,
        "max_pool_connections": 2 * MAX_DOWNLOADS,
        "retries": {"total_max_attempts": 1},  # Retries here or in s3fs would multiply our own attempts.
        "user_agent": f"shardio/{__version__}",  # Building botocore's own takes a seventh of a small request's CPU.
        **options.get("config_kwargs", {}),
    }
    fs = PrefixRoleFileSystem(**{**PrefixRoleFileSystem._get_kwargs_from_urls(url), **options})
    fs.retries = 1
    # When a PUT that waits for "100 Continue" is refused, the next request on that connection hangs.
    fs.connect().meta.events.unregister("before-call.s3", add_expect_header)
    return fs, fs._strip_protocol(url)


def version_of(details: Mapping[str, Any]) -> str:
    """The value among fsspec's details of a file that changes when the file does, or "" if there is none."""
    version = next((details[key] for key in _VERSION_KEYS if details.get(key)), "")
    return str(version.timestamp() if isinstance(version, datetime) else version)


def file_info(details: Mapping[str, Any]) -> FileInfo:
    """Convert fsspec's details of a file."""
    if details["type"] == "directory":
        return FileInfo(None, is_folder=True)
    version = version_of(details).strip('"')  # An ETag may be quoted in a listing and bare otherwise.
    return FileInfo(int(details["size"]), (version,) if version else ())


def causes(error: BaseException | None) -> Iterator[BaseException]:
    while error:
        yield error
        error = error.__cause__


def http_status(error: BaseException) -> int | None:
    """The HTTP status of an error, wherever aiohttp, botocore, gcsfs or huggingface_hub keep it."""
    for cause in causes(error):
        response = getattr(cause, "response", None)
        if isinstance(response, dict):
            is_timeout = response.get("Error", {}).get("Code") == "RequestTimeout"  # S3 sends this one as a 400.
            return 408 if is_timeout else response.get("ResponseMetadata", {}).get("HTTPStatusCode")
        if status_code := getattr(response, "status_code", None):
            return int(status_code)
    status = getattr(error, "status", None) or getattr(error, "code", None)
    return status if isinstance(status, int) else None


def retry_after(error: BaseException) -> float:
    """The seconds that an error's Retry-After header asks a client to wait, or 0 if it has no valid one."""
    for cause in causes(error):
        response = getattr(cause, "response", cause)
        if isinstance(response, dict):
            headers = response.get("ResponseMetadata", {}).get("HTTPHeaders")
        else:
            headers = getattr(response, "headers", None)
        if text := (headers or {}).get("retry-after"):
            with suppress(ValueError):
                return float(text) if text.isdecimal() else parsedate_to_datetime(text).timestamp() - time.time()
    return 0


class Client:
    """A file system with blocking methods. `root` is the path in it of the URL that it was made for."""

    def __init__(self, fs: Any, root: str, settings: Settings) -> None:
        self.fs = fs
        self.root = root
        # Most blocking file systems serve one thread at a time.
        self.lock: AbstractContextManager[Any] = nullcontext() if fs.async_impl else threading.RLock()
        self.download_slots = asyncio.Semaphore(MAX_DOWNLOADS if fs.async_impl else 1)
        self.logged_waits: set[str] = set()  # The kinds of delay, such as throttling, that have been logged.
        self._settings = settings
        self._loop = get_loop()
        self._unfinished: set[Future[Any]] = set()

    def start(self, work: Coroutine[Any, Any, T]) -> Future[T]:
        """Run a coroutine on fsspec's event loop, whose thread never delays an exit. The future can cancel it."""
        future = asyncio.run_coroutine_threadsafe(work, self._loop)
        # If a forked child freed its copy of a running task, that would close the parent's connection.
        self._unfinished.add(future)
        future.add_done_callback(self._unfinished.discard)
        return future

    def run(self, work: Coroutine[Any, Any, T]) -> T:
        """Run a coroutine on the event loop, and wait for its result."""
        future = self.start(work)
        try:
            return wait_for_io(future)
        finally:
            future.cancel()

    def info(self, path: str) -> FileInfo:
        return file_info(self.details(path))

    def details(self, path: str) -> Any:
        """fsspec's details of a file or a folder as it is now."""
        return self.fs.info(path)

    def listing(self, path: str, deep: bool, **options: Any) -> Any:
        """fsspec's details of what a folder holds now. If `deep`, of all files below it."""
        return self.fs.find(path, detail=True, **options).values() if deep else self.fs.ls(path, detail=True, **options)

    def read(self, path: str, start: int, size: int | None, owner: str) -> bytes:
        """Read a range, or the rest of the file if `size` is None. `AsyncClient` explains `owner`."""
        try:
            data = self._fetch(path, start, None if size is None else start + size)
        except Exception as error:
            return _empty_if_past_end(error)
        ignored_range = size is not None and len(data) > size
        return data[start:][:size] if ignored_range else data

    async def read_async(self, path: str, start: int, size: int | None, owner: str) -> bytes:
        """Like `read`, on the event loop."""
        return await asyncio.to_thread(self.read, path, start, size, owner)

    def forget(self, path: str, owner: str) -> None:
        """Make the next read of this file go to the server."""

    def _fetch(self, path: str, start: int, end: int | None) -> bytes:
        # A blocking file system reads megabytes ahead by default. One that the user has told to cache may do so.
        reads_ahead = not self.fs.async_impl and not isinstance(self.fs, CachingFileSystem)
        options = {"cache_type": "none"} if reads_ahead else {}
        with self.lock:
            return bytes(self.fs.cat_file(path, start=start, end=end, **options))


class HubClient(Client):
    """The Hugging Face Hub, whose file system keeps every listing, whatever its options say.

    Its own reads trust the sizes in those listings, so here each read is one plain request. Several can run at once.
    """

    def __init__(self, fs: Any, root: str, settings: Settings) -> None:
        super().__init__(fs, root, settings)
        self.download_slots = asyncio.Semaphore(_MAX_HUB_DOWNLOADS)
        self._threads = ThreadPoolExecutor(_MAX_HUB_DOWNLOADS, "shardio-hub")
        self._urls: dict[str, str] = {}

    def details(self, path: str) -> Any:
        # Only the expanded details hold the version.
        return self._with_timeout(partial(self.fs.info, path, refresh=True, expand_info=True))

    def listing(self, path: str, deep: bool, **options: Any) -> Any:
        return super().listing(path, deep, refresh=True, **options)

    async def read_async(self, path: str, start: int, size: int | None, owner: str) -> bytes:
        return await asyncio.get_running_loop().run_in_executor(self._threads, self.read, path, start, size, owner)

    def _fetch(self, path: str, start: int, end: int | None) -> bytes:
        from huggingface_hub import utils

        if path not in self._urls:
            with self.lock:
                self._urls[path] = self._with_timeout(partial(self.fs.url, path))
        headers = {
            **utils.build_hf_headers(token=self.fs.token),
            "Accept-Encoding": "identity",
            "Range": f"bytes={start}-{'' if end is None else end - 1}",
        }
        response = utils.get_session().get(self._urls[path], headers=headers, timeout=self._settings.timeout)
        utils.hf_raise_for_status(response)
        return bytes(response.content if response.status_code == 206 else response.content[start:end])

    def _with_timeout(self, work: Callable[[], T]) -> T:
        """The Hub's client would wait forever for a silent server, so it runs in a thread that can be left behind."""
        future: Future[T] = Future()

        def run() -> None:
            try:
                future.set_result(work())
            except Exception as error:
                future.set_exception(error)

        threading.Thread(target=run, name="shardio-hub-metadata", daemon=True).start()
        return future.result(self._settings.timeout)


def _empty_if_past_end(error: Exception) -> bytes:
    if http_status(error) != 416:
        raise error
    return b""


class _RangeIgnoredError(Exception):
    """The server answered a request for a range with the whole file."""


class AsyncClient(Client):
    """An asynchronous file system, such as those of the object stores.

    If the server ignores ranges, each file is downloaded once into a temporary file. That copy serves only reads
    with the same `owner`, a token for one opening of a URL, so that whoever opens the URL later sees current data.
    """

    def __init__(self, fs: Any, root: str, settings: Settings) -> None:
        super().__init__(fs, root, settings)
        self._loop = fs.loop
        self._whole_files: dict[tuple[str, str], IO[bytes]] = {}  # The last one used is last.
        self._downloading_whole = asyncio.Lock()
        self._has_warned = False

    def read(self, path: str, start: int, size: int | None, owner: str) -> bytes:
        return self.run(self.read_async(path, start, size, owner))

    async def read_async(self, path: str, start: int, size: int | None, owner: str) -> bytes:
        key = path, owner
        file = self._whole_files.get(key)
        if file is None:
            try:
                return await self._read_range(path, start, size)
            except _RangeIgnoredError:
                async with self._downloading_whole:
                    file = self._whole_files.get(key) or await self._download_whole(path)
            except Exception as error:
                return _empty_if_past_end(error)
        self._whole_files.pop(key, None)
        self._whole_files[key] = file
        rest = max(file.tell() - start, 0)
        return os.pread(file.fileno(), rest if size is None else min(size, rest), start)

    def forget(self, path: str, owner: str) -> None:
        self._whole_files.pop((path, owner), None)

    async def _read_range(self, path: str, start: int, size: int | None) -> bytes:
        if size is None:
            return bytes(await self.fs._cat_file(path, start=start))
        async with asyncio.timeout(self._settings.timeout * (2 + size / _MIN_BYTES_PER_TIMEOUT)):
            data = bytes(await self.fs._cat_file(path, start=start, end=start + size))
        if len(data) > size:
            raise _RangeIgnoredError
        return data

    async def _copy_to(self, path: str, file: IO[bytes]) -> None:
        """Download a whole file in one request without a range."""
        async with await self.fs.open_async(path) as stream:
            while data := await stream.read(_COPY_STEP):
                file.write(data)

    async def _download_whole(self, path: str) -> IO[bytes]:
        """Download into a temporary file, and drop the least recently used ones to make room for it."""
        file = tempfile.TemporaryFile()  # noqa: SIM115 - It is closed when it is dropped.
        await self._copy_to(path, file)
        file.flush()
        room = self._settings.cache_size - file.tell()
        for count, (key, other) in enumerate(reversed(list(self._whole_files.items())), start=1):
            room -= other.tell()
            if room < 0 or count >= _MAX_WHOLE_FILES:
                self._whole_files.pop(key, None)
        if not self._has_warned:
            self._has_warned = True
            logging.getLogger("shardio").warning("%s: the server ignores Range, so files come whole", redact(path))
        return file


class HttpClient(AsyncClient):
    """A web server. fsspec takes any answer without an error status for the bytes it asked for, so each is checked."""

    def info(self, path: str) -> FileInfo:
        return self.run(self._info(path))

    async def open_download(self, url: str) -> Any:
        """An aiohttp response with the whole file. gzip and zstd are left for the caller to undo, as in any file."""
        response = await self._get(url, auto_decompress=False)
        if _content_encoding(response) in ("deflate", "br"):
            response.close()
            return await self._get(url)
        return response

    async def _info(self, url: str) -> FileInfo:
        """Ask for the first byte. That shows whether ranges work, and a signed URL does not allow HEAD."""
        headers = {**self.fs.kwargs["headers"], "Range": "bytes=0-0"}
        async with await self._get(url, headers=headers, auto_decompress=False) as response:
            if response.status == 416 or response.content_length == 0:
                return FileInfo(0)
            size = response.headers.get("Content-Range", "").rpartition("/")[2]
            if response.status != 206 or not size.isdecimal() or _content_encoding(response) != "identity":
                return FileInfo(None)
            await response.read()  # Otherwise the connection is not used again.
            version = response.headers.get("ETag") or response.headers.get("Last-Modified")
            return file_info({"type": "file", "size": size, "ETag": version})

    async def _get(self, url: str, **options: Any) -> Any:
        session = await self.fs.set_session()
        options = {**self.fs.kwargs, **options, "raise_for_status": _check_status}
        return await session.get(self.fs.encode_url(url), **options)

    async def _read_range(self, path: str, start: int, size: int | None) -> bytes:
        end = None if size is None else start + size
        check = partial(_check_range, start, end)
        return bytes(await self.fs._cat_file(path, start=start or None, end=end, raise_for_status=check))[:size]

    async def _copy_to(self, path: str, file: IO[bytes]) -> None:
        await self.fs._get_file(path, file, raise_for_status=_check_status)


async def _check_status(response: Any) -> None:
    """Refuse an answer that is not the file. aiohttp's own check passes a 204, or a redirect that leads nowhere."""
    from aiohttp import ClientResponseError

    if response.status not in (200, 206, 416):
        response.release()
        raise ClientResponseError(
            response.request_info, (), status=response.status, message=response.reason or "", headers=response.headers
        )


async def _check_range(start: int, end: int | None, response: Any) -> None:
    """Refuse, before its body is read, an answer that does not hold the bytes from `start` to `end`."""
    await _check_status(response)
    if response.status == 200:
        length = response.content_length if _content_encoding(response) == "identity" else None
        is_all_wanted = start == 0 and (end is None or (length is not None and length <= end))
        if not is_all_wanted:
            response.close()
            raise _RangeIgnoredError
    elif response.status == 206:
        sent = re.fullmatch(r"bytes (\d+)-(\d+)/(\d+|\*)", response.headers.get("Content-Range", ""))
        if sent and int(sent[1]) == start:
            sent_end = int(sent[2]) + 1
            if sent_end == end or sent[3] in ("*", str(sent_end)):  # The file may end before the range does.
                return
        response.close()
        raise ConnectionError("the server sent another range than the one asked for")


def _content_encoding(response: Any) -> str:
    return str(response.headers.get("Content-Encoding", "identity")).lower()
