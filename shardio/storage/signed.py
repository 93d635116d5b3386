"""A short cut for the many small reads from S3: sign one URL for each file, and ask for its ranges over plain HTTP.

A request through botocore holds the GIL about three times as long, and a rank makes hundreds before its first steps.
"""

import threading
import time
import urllib.request
from collections.abc import Mapping
from typing import Any

import aiohttp

from shardio.storage.http import Http

_FRESH = 120  # seconds for which a URL is used; temporary keys are renewed well before they run out
_PLAIN = {"anon", "key", "secret", "token", "profile", "endpoint_url"}


class Signed:
    def __init__(self, fs: Any, http: Http, options: Mapping[str, Any]) -> None:
        self._fs, self._http, self._signing = fs, http, threading.Lock()
        self._urls: dict[str, str] = {}
        self._since = 0.0
        self._works = set(options) <= _PLAIN  # other options may say how to reach the server

    def read(self, path: str, start: int, size: int, visit: str) -> bytes | None:
        """None if the usual client must do it, as it then will from now on."""
        if not self._works:
            return None
        try:
            if url := self._url(path):
                return bytes(self._http.run(self._http.read(url, start, size, visit)))
        except aiohttp.ClientResponseError as error:
            if error.status in (404, 408, 429) or error.status >= 500:
                raise
        except aiohttp.ClientConnectorError:  # such as a certificate that only botocore was told of
            pass
        self._works = False
        return None

    def _url(self, path: str) -> str | None:
        with self._signing:
            if time.monotonic() - self._since > _FRESH:
                self._urls, self._since = {}, time.monotonic()
            if path not in self._urls:
                self._fs.s3.meta.events.register("choose-signer.s3.GetObject", _version_4, unique_id="shardio")
                url = self._fs.url(path, expires=900)
                scheme, _, host, *_ = url.split("/")
                if scheme[:-1] in urllib.request.getproxies() and not urllib.request.proxy_bypass(host):
                    return None
                self._urls[path] = url
            return self._urls[path]


def _version_4(signature_version: Any, **others: Any) -> str | None:
    """Left alone, botocore signs URLs by version 2, which newer buckets refuse."""
    return "s3v4-query" if signature_version in ("s3-query", "s3v4-query", "v4-query") else None
