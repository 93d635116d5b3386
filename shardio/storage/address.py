"""A URL with its options. Every request passes through here, to be retried and to have its error made safe to show."""

import copy
import hashlib
import logging
import os
import random
import re
import secrets
import threading
import time
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, NoReturn, TypeVar
from urllib.parse import quote

from tenacity import AsyncRetrying, RetryCallState, Retrying, retry_if_exception

from shardio.errors import ShardError, StorageError, UsageError
from shardio.parallel import sleep_unless_cancelled
from shardio.storage.clients import Client, causes, connect, http_status, retry_after
from shardio.storage.interface import MissingError, StorageOptions, UnsupportedError
from shardio.storage.settings import Settings
from shardio.storage.urls import HTTP_SCHEMES, add_suffix, redact, secrets_of

T = TypeVar("T")
_PERMANENT_ERRORS = (PermissionError, IsADirectoryError, NotADirectoryError, ValueError, TypeError, NotImplementedError)
_PERMANENT_BOTO_ERRORS = ("NoCredentialsError", "PartialCredentialsError", "ParamValidationError", "ProfileNotFound")
_THROTTLING_STATUSES = (429, 503)
_TIMED_OUT = "timed out (see SHARDIO_TIMEOUT)"
_CLIENT_VARIABLE = re.compile(r"AWS_.*|(?i:.*_proxy)")  # The environment variables that a new client reads.

# Both are keyed by process id. A forked child keeps its parent's clients, since closing one would break the parent's
# connections, and it may have inherited a lock that was held.
_clients: dict[tuple[int, str], Client] = {}
_connection_locks: dict[int, threading.Lock] = {}


class ExistsError(StorageError):
    """A server refused a conditional write, because the file exists or has changed."""


class Address:
    """The URL of a file or a folder. It holds no client, so it survives forks and pickles."""

    def __init__(self, url: str, options: StorageOptions = None) -> None:
        if not isinstance(options, Mapping | None):
            raise UsageError(f"storage_options must be a dict, not a {type(options).__name__}")
        scheme, _, after_scheme = url.partition("://")
        self.label = redact(url)  # It holds no credentials.
        self.settings = Settings.read()
        self.is_http = scheme in HTTP_SCHEMES
        self._url = url
        self._options = dict(options or {})
        self._suffix = ""  # What `child` has added to the URL.
        self._owner = secrets.token_hex(8)  # Shared with the children. See AsyncClient.
        self._is_chained = bool(re.search(r"::\w+://", url))  # As in zip://data::s3://bucket/all.zip.

        # Addresses share a client if all that went into making it is the same.
        host = after_scheme.partition("/")[0]
        server = url if self._is_chained else (scheme, host, self.is_http and "%" in url)
        variables = sorted(item for item in os.environ.items() if _CLIENT_VARIABLE.fullmatch(item[0]))
        identity = repr((server, self._options, self.settings, variables))
        self._client_key = hashlib.sha256(identity.encode()).hexdigest()
        self.client()  # A wrong option is reported at once.

    def child(self, name: str) -> "Address":
        """The address of a file or folder below this one, or this one if `name` is empty."""
        if not name:
            return self
        child = copy.copy(self)
        child.label = f"{self.label.rstrip('/')}/{name}"
        child._suffix += "/" + (quote(name) if self.is_http else name)
        return child

    def full_url(self) -> str:
        """The URL with its credentials."""
        return add_suffix(self._url, self._suffix) if self._suffix else self._url

    def client(self) -> Client:
        """This process's client for the server."""
        pid = os.getpid()
        key = pid, self._client_key
        if key not in _clients:
            with _connection_locks.setdefault(pid, threading.Lock()):
                if key not in _clients:
                    _clients[key] = self._connect()
        return _clients[key]

    def call(self, action: str, work: Callable[[Any, str], T]) -> T:
        """Return `work(file_system, path)`, and repeat it after a transient failure.

        Whatever fails in the end is a StorageError that says "cannot `action`".
        """
        client, path = self.client(), self._path()

        def attempt() -> T:
            with client.lock:
                return work(client.fs, path)

        return self._retrying(action)(attempt)

    def read(self, start: int = 0, size: int | None = None) -> bytes:
        """Read a range, or the rest of the file, in one request. A range past the end comes back short."""
        if size == 0:
            return b""
        return self._retrying("read")(self.client().read, self._path(), start, size, self._owner)

    async def read_async(self, start: int, size: int) -> bytes:
        """Like `read`, on the client's event loop."""
        retrying = AsyncRetrying(**self._retry_policy("read"))
        return await retrying(self.client().read_async, self._path(), start, size, self._owner)

    def forget(self) -> None:
        """Make the next read go to the server, even if that one sends only whole files."""
        self.client().forget(self._path(), self._owner)

    def _path(self) -> str:
        """The path as the file system wants it."""
        if self.is_http:
            return self.full_url()
        client = self.client()
        root: str = client.root if self._is_chained else client.fs._strip_protocol(self._url)
        return root.rstrip("/") + self._suffix

    def _log_once(self, kind: str, message: str) -> None:
        """Log a warning, but only the first of each kind for this server in this process."""
        if kind not in self.client().logged_waits:
            self.client().logged_waits.add(kind)
            logging.getLogger("shardio").warning("%s: %s", self.label, message)

    def _retrying(self, action: str) -> Retrying:
        """An object that calls a blocking function, and repeats it after a transient failure."""
        return Retrying(sleep=sleep_unless_cancelled, **self._retry_policy(action))

    def _retry_policy(self, action: str) -> dict[str, Any]:
        """The arguments for tenacity, for one request."""
        attempts = _Attempts(self.settings)

        def record(state: Any) -> None:
            attempts.record(state.outcome.exception())
            if attempts.is_throttled:
                self._log_once(
                    "throttling",
                    f"the server is throttling requests ({self._redact(attempts.diagnosis.reason)}), so each is "
                    f"repeated for {self.settings.throttle_wait:g} seconds (SHARDIO_THROTTLE_WAIT)",
                )
            elif attempts.diagnosis.reason == _TIMED_OUT and not attempts.are_used_up:
                self._log_once(
                    "timeout", f"a request {_TIMED_OUT}, and is tried up to {self.settings.retries} more times"
                )

        def give_up(state: RetryCallState) -> NoReturn:
            # This runs outside any except block, so the library's error, which may quote credentials, is not chained.
            error_type, reason, _ = attempts.diagnosis
            tries = f" (tried {state.attempt_number} times)" if state.attempt_number > 1 else ""
            raise error_type(f"{self.label}: cannot {action}: {self._redact(reason)}{tries}")

        return {
            "retry": retry_if_exception(_is_from_library),
            "after": record,
            "stop": lambda state: attempts.are_used_up,
            "wait": lambda state: attempts.pause,
            "retry_error_callback": give_up,
        }

    def _redact(self, text: str) -> str:
        return redact(text, secrets_of(self._url, self._options))

    def _connect(self) -> Client:
        try:
            return connect(self._url, self._options, self.settings)
        except Exception as error:
            reason = self._redact(str(error))
        raise StorageError(f"{self.label}: cannot open: {reason}")


class _Diagnosis(NamedTuple):
    """What a library's error means: what to raise in its place, and whether another attempt may succeed."""

    error_type: type[StorageError]
    reason: str
    is_transient: bool = False


class _Attempts:
    """The failed attempts of one request, and what follows from the last of them.

    A throttled request is repeated until a deadline. After other failures, it is repeated a set number of times.
    """

    diagnosis: _Diagnosis
    is_throttled: bool  # Whether the last answer was 429 or 503, and the deadline has not passed.
    are_used_up: bool
    pause: float  # The seconds before the next attempt.

    def __init__(self, settings: Settings) -> None:
        self._retries = settings.retries
        self._count = self._count_unthrottled = 0
        self._throttle_deadline = time.monotonic() + settings.throttle_wait

    def record(self, error: BaseException) -> None:
        self._count += 1
        self.diagnosis = _diagnose(error)
        self.pause = _backoff(self._count)
        time_left = self._throttle_deadline - time.monotonic()
        is_from_proxy = type(error).__name__ == "ClientHttpProxyError"  # A proxy answers 503 for an unknown host.
        has_throttling_status = http_status(error) in _THROTTLING_STATUSES and not is_from_proxy
        self.is_throttled = has_throttling_status and time_left > 0
        if self.is_throttled:
            # The backoff is added, so that ranks that were told the same time do not all return at once.
            self.pause = min(self.pause + max(retry_after(error), 0), time_left)
            self.are_used_up = False
        elif has_throttling_status:
            self.are_used_up = self._count > self._retries
        else:
            self._count_unthrottled += 1
            self.are_used_up = self._count_unthrottled > self._retries or not self.diagnosis.is_transient


def _diagnose(error: BaseException) -> _Diagnosis:
    """Interpret an error of fsspec, aiohttp or botocore."""
    status = http_status(error)
    reason = str(getattr(error, "message", None) or error) or type(error).__name__
    if status == 404 or isinstance(error, FileNotFoundError):
        return _Diagnosis(MissingError, reason if status and "bucket" in reason.lower() else "no such file")
    if status == 412 or isinstance(error, FileExistsError):
        return _Diagnosis(ExistsError, "it exists")
    if status == 501:
        return _Diagnosis(UnsupportedError, f"HTTP {status}, {reason}")
    if status:
        return _Diagnosis(StorageError, f"HTTP {status}, {reason}", status in (408, 409, 429) or status >= 500)
    if any("Timeout" in type(cause).__name__ for cause in causes(error)):
        return _Diagnosis(StorageError, _TIMED_OUT, is_transient=True)
    if type(error).__name__ == "ClientProxyConnectionError":
        return _Diagnosis(StorageError, f"the proxy cannot be reached: {reason}", is_transient=True)
    is_permanent = isinstance(error, _PERMANENT_ERRORS) or type(error).__name__ in _PERMANENT_BOTO_ERRORS
    return _Diagnosis(StorageError, reason, not is_permanent)


def _is_from_library(error: BaseException) -> bool:
    return isinstance(error, Exception) and not isinstance(error, ShardError)


def _backoff(failures: int) -> float:
    """The seconds before the next attempt. tenacity's own jitter would draw from the user's `random` generator."""
    return min(0.05 * 2.0 ** min(failures, 10), 10) * random.SystemRandom().uniform(0.5, 1.5)
