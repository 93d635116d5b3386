"""A URL with its options: the one place where a server is asked, asked again, and its errors are made safe to show."""

import copy
import hashlib
import importlib.util
import os
import random
import re
import secrets
import threading
from collections.abc import Callable, Coroutine, Iterator, Mapping
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any, NamedTuple, TypeVar
from urllib.parse import quote

from shardio.errors import ShardError, StorageError, UsageError
from shardio.storage import threads
from shardio.storage.interface import ExistsError as ExistsError
from shardio.storage.interface import MissingError as MissingError
from shardio.storage.interface import StorageOptions as StorageOptions
from shardio.storage.settings import Settings
from shardio.storage.stats import Stat, listed
from shardio.storage.urls import add_suffix, redact, secrets_of

T = TypeVar("T")
_HTTP, _S3 = ("http", "https"), ("s3", "s3a")
_EXTRAS = dict.fromkeys(_HTTP, ("http", "aiohttp")) | dict.fromkeys(_S3, ("s3", "s3fs"))
_HOPELESS = (PermissionError, IsADirectoryError, NotADirectoryError, ValueError, TypeError, NotImplementedError)
_HOPELESS_NAMES = ("NoCredentialsError", "PartialCredentialsError", "ParamValidationError", "ProfileNotFound")
_SLOWEST = 256 << 10  # bytes that a request must bring in each timeout, on average


class _Client(NamedTuple):
    fs: Any
    root: str
    turn: AbstractContextManager[Any]  # most synchronous clients serve one thread at a time
    http: Any = None
    signed: Any = None


# By process. A parent's clients stay here for good: closing one in a child would break the parent's connections.
_clients: dict[tuple[int, str], _Client] = {}
_connecting: dict[int, threading.Lock] = {}


class Address:
    """Holds no client, so it survives forks and pickles. `label` is the URL without credentials."""

    def __init__(self, url: str, options: StorageOptions = None) -> None:
        if not isinstance(options, Mapping | None):
            raise UsageError(f"storage_options must be a dict, not a {type(options).__name__}")
        self.label, self.settings = redact(url), Settings.read()
        self._url, self._options, self._inner = url, dict(options or {}), ""
        self._scheme, _, rest = url.partition("://")
        self._chained = bool(re.search(r"::\w+://", url))
        self.is_http = self._scheme in _HTTP
        self._visit = secrets.token_hex(8)
        self._encoded = self.is_http and "%" in url  # encoding it anew could break a signature
        origin = url if self._chained else (self._scheme, rest.partition("/")[0], self._encoded)
        aws = sorted(item for item in os.environ.items() if item[0].startswith("AWS_"))
        self._key = hashlib.sha256(repr((origin, self._options, self.settings, aws)).encode()).hexdigest()
        self._client()

    def __repr__(self) -> str:
        return f"<Address {self.label!r}>"

    def child(self, name: str) -> "Address":
        if not name:
            return self
        child = copy.copy(self)
        child.label = f"{self.label.rstrip('/')}/{name}"
        child._inner += "/" + (quote(name) if self.is_http else name)
        return child

    def full_url(self) -> str:
        return add_suffix(self._url, self._inner)

    def call(self, action: str, work: Callable[[Any, str], T]) -> T:
        """Run `work(filesystem, path)`, again after a fault that may pass. Whatever fails is a StorageError."""
        client = self._client()
        path = self._path(client)
        for attempt in range(self.settings.retries + 1):
            if attempt:  # the jitter is from the system: the user's generator must not move
                threads.pause(min(0.05 * 2**attempt, 10) * random.SystemRandom().uniform(0.5, 1.5))
            try:
                with client.turn:
                    return work(client.fs, path)
            except ShardError:
                raise
            except Exception as error:
                kind, passing, why = _judge(error)
            if not passing:
                break
        # Raised out here, so that the library's error, which may quote credentials, is not chained to it.
        tries = f" (tried {attempt + 1} times)" if attempt else ""
        raise kind(f"{self.label}: cannot {action}: {self._safe(why)}{tries}")

    def read(self, start: int = 0, size: int | None = None, quick: bool = False) -> bytes:
        """One request. A range past the end comes back short. `quick` is for bytes that the caller will check."""
        return self.call("read", partial(self._read, start, size, quick)) if size != 0 else b""

    def stat(self) -> Stat:
        if self.is_http:
            stat: Stat = self.over_http(lambda http, url: http.stat(url))
            return stat
        return self.call("read", lambda fs, path: Stat.of(fs.info(path)))

    def size(self) -> int:
        if (stat := self.stat()).is_folder:
            raise MissingError(f"{self.label}: cannot read: it is a folder")
        return self.over_http(lambda http, url: http.measure(url, self._visit)) if stat.size is None else stat.size

    def entries(self, deep: bool) -> list[tuple[str, Stat]]:
        """What is in a folder, by name. If `deep`, the files below it, by their paths from it."""
        return self.call("list the folder", partial(listed, deep))

    def over_http(self, work: Callable[[Any, str], Coroutine[Any, Any, T]]) -> T:
        """`call`, for a coroutine of the `Http` client and the URL."""
        http = self._client().http
        result: T = self.call("read", lambda fs, url: http.run(work(http, url)))
        return result

    def forget(self) -> None:
        """Make the next read go to the server, even if that one sends only whole files."""
        if (client := self._client()).http:
            client.http.forget(self._path(client), self._visit)

    def _read(self, start: int, size: int | None, quick: bool, fs: Any, path: str) -> bytes:
        if http := self._client().http:
            return bytes(http.run(http.read(path, start, size, self._visit)))
        signed = self._client().signed if quick else None
        if signed and (found := signed.read(path, start, size, self._visit)) is not None:
            return bytes(found)
        limit = {"timeout": self.settings.timeout * (2 + size / _SLOWEST)} if fs.async_impl and size else {}
        try:
            data = bytes(fs.cat_file(path, start=start, end=None if size is None else start + size, **limit))
        except Exception as error:
            if _status(error) == 416:
                return b""
            raise
        return data[start : start + size] if size and len(data) > size else data  # the range was ignored

    def _path(self, client: _Client) -> str:
        if self.is_http:
            base, mark, query = self._url.partition("?")
            return (base.rstrip("/") + self._inner if self._inner else base) + mark + query
        root: str = client.root if self._chained else client.fs._strip_protocol(self._url)
        return root.rstrip("/") + self._inner

    def _safe(self, text: str) -> str:
        return redact(text, secrets_of(self._url, self._options))

    def _client(self) -> _Client:
        key = os.getpid(), self._key
        if key not in _clients:
            with _connecting.setdefault(key[0], threading.Lock()):
                if key not in _clients:
                    _clients[key] = self._connect()
        return _clients[key]

    def _connect(self) -> _Client:
        extra, module = _EXTRAS.get(self._scheme, ("http", "fsspec"))
        if not (importlib.util.find_spec("fsspec") and importlib.util.find_spec(module)):
            raise StorageError(f'{self.label} needs {module}: run pip install ".[{extra}]" in the shardio checkout')
        try:
            return self._make_client()
        except Exception as error:
            why = self._safe(str(error))
        raise StorageError(f"{self.label}: cannot open: {why}")

    def _make_client(self) -> _Client:
        """No remembered listings, and no retries under ours. What the user gave comes first."""
        from fsspec.core import url_to_fs

        options = {"skip_instance_cache": True, "use_listings_cache": False, **self._options}
        if self._scheme not in _EXTRAS:
            fs, root = url_to_fs(self._url, **options)
            return _Client(fs, root, nullcontext() if fs.async_impl else threading.RLock())

        from shardio.storage.http import Http
        from shardio.storage.signed import Signed

        if self.is_http:
            http = Http(self.settings, {"encoded": self._encoded, **self._options})
            return _Client(http.fs, "", nullcontext(), http)
        from botocore.handlers import add_expect_header

        options["config_kwargs"] = {
            "connect_timeout": self.settings.timeout,
            "read_timeout": self.settings.timeout,
            "max_pool_connections": 2 * threads.THREADS,
            "retries": {"total_max_attempts": 1},
            **self._options.get("config_kwargs", {}),
        }
        fs, root = url_to_fs(self._url, **options)
        fs.retries = 1
        # When a PUT that waits for "100 Continue" is refused, the next request on that connection hangs.
        fs.connect().meta.events.unregister("before-call.s3", add_expect_header)
        return _Client(
            fs, root, nullcontext(), signed=Signed(fs, Http(self.settings, {"encoded": True}), self._options)
        )


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    while error:
        yield error
        error = error.__cause__


def _status(error: BaseException) -> int | None:
    """The HTTP status, wherever aiohttp, botocore or gcsfs keep it."""
    for cause in _causes(error):
        response = getattr(cause, "response", None)
        if isinstance(response, dict):
            slow = response.get("Error", {}).get("Code") == "RequestTimeout"  # S3 sends this one as a 400
            return 408 if slow else response.get("ResponseMetadata", {}).get("HTTPStatusCode")
    status = getattr(error, "status", None) or getattr(error, "code", None)
    return status if isinstance(status, int) else None


def _judge(error: Exception) -> tuple[type[StorageError], bool, str]:
    """What to raise, whether trying again may help, and the reason."""
    status = _status(error)
    why = str(getattr(error, "message", None) or error) or type(error).__name__
    if status == 404 or isinstance(error, FileNotFoundError):
        return MissingError, False, why if "bucket" in why.lower() and status else "no such file"
    if status == 412 or isinstance(error, FileExistsError):
        return ExistsError, False, "it exists"
    if status:
        return StorageError, status in (408, 409, 429) or (status >= 500 and status != 501), f"HTTP {status}, {why}"
    if any("Timeout" in type(cause).__name__ for cause in _causes(error)):
        return StorageError, True, "timed out (see SHARDIO_TIMEOUT)"
    return StorageError, not (isinstance(error, _HOPELESS) or type(error).__name__ in _HOPELESS_NAMES), why
