"""An HTTP server on 127.0.0.1 that serves a folder, keeps a log, and fails on request.

It also answers the reading calls of S3, with the folder's subfolders as buckets.
"""
# mypy: ignore-errors

import re
import sys
import threading
import time
from contextlib import suppress
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import parse_qs, unquote


@dataclass
class Request:
    method: str
    path: str
    query: str
    headers: dict
    began: float
    ended: float = 0.0  # when the answer set out
    start: int = 0
    bytes: int = 0
    fault: object = None


class Web(ThreadingHTTPServer):
    """Use it in a `with`. Set `delay` (seconds for each request) and `ranges` (False ignores them) at any time."""

    request_queue_size = 1024

    def __init__(self, root, delay=0.0, handler=None):
        super().__init__(("127.0.0.1", 0), handler or Handler)
        self.root, self.delay, self.ranges = Path(root), delay, True
        self.retry_after = None  # The header of this name, for faults that are a status.
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.log, self.closing = [], threading.Event()
        self._faults, self._lock = [], threading.Lock()

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()
        return self

    def __exit__(self, *error):
        self.closing.set()
        self.shutdown()
        self.server_close()

    def fail(self, pattern, *faults, forever=False):
        """Answer the next requests whose path matches with these faults, one each.

        A fault is a status, "cut" (half the body), "drop" (no answer), "stall", "flip" (one wrong byte),
        "shift" (another range), or None for a good answer.
        """
        self._faults.append((pattern, list(faults), forever))

    def heal(self):
        self._faults.clear()

    def requests(self, pattern=""):
        return [request for request in self.log if re.search(pattern, request.path)]

    def sent(self, pattern=""):
        return sum(request.bytes for request in self.requests(pattern))

    def next_fault(self, path):
        with self._lock:
            for pattern, faults, forever in self._faults:
                if faults and re.search(pattern, path):
                    return faults[0] if forever else faults.pop(0)
        return None

    def handle_error(self, request, address):
        if not isinstance(sys.exception(), ConnectionError):  # clients may hang up
            super().handle_error(request, address)


def in_sequence(requests):
    """The longest chain of requests in which each began after the one before was answered."""
    count, free = 0, 0.0
    for request in sorted((request for request in requests if request.ended), key=lambda request: request.ended):
        if request.began >= free:
            count, free = count + 1, request.ended
    return count


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_GET(self):
        web, (path, _, query) = self.server, self.path.partition("?")
        self.entry = Request(self.command, unquote(path), query, dict(self.headers), time.monotonic())
        fault = self.entry.fault = web.next_fault(self.entry.path)
        web.log.append(self.entry)
        web.closing.wait(600 if fault == "stall" else web.delay)
        self.entry.ended = time.monotonic()
        file = web.root / self.entry.path.lstrip("/")
        if fault in ("drop", "stall"):
            self.close_connection = True
        elif isinstance(fault, int):
            self._answer(fault, headers={"Retry-After": web.retry_after} if web.retry_after else {})
        elif "list-type=2" in query:
            self._list(file, parse_qs(query).get("prefix", [""])[0])
        elif ".." in file.parts or not file.is_file():
            self._answer(404)
        else:
            self._send(file, fault)

    do_HEAD = do_GET

    def log_message(self, *args):
        pass

    def _send(self, file, fault):
        stat = file.stat()
        start, stop, status = 0, stat.st_size, 200
        headers = {"ETag": f'"{stat.st_mtime_ns:x}-{stat.st_size:x}"'}
        if self.server.ranges and (asked := re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", ""))):
            start, stop, status = int(asked[1]) + (fault == "shift"), min(int(asked[2] or stop) + 1, stop), 206
            if start >= stat.st_size:
                return self._answer(416)
            headers["Content-Range"] = f"bytes {start}-{stop - 1}/{stat.st_size}"
        with file.open("rb") as opened:
            opened.seek(start)
            body = bytearray(opened.read(stop - start))
        if fault == "flip":
            body[0] ^= 1
        self.entry.start = start
        return self._answer(status, body, headers, cut=fault == "cut")

    def _list(self, bucket, prefix):
        folder, entries = prefix[: prefix.rfind("/") + 1], ""
        with suppress(OSError):
            for path in sorted((bucket / folder).iterdir()):
                if (key := folder + path.name).startswith(prefix) and path.is_dir():
                    entries += f"<CommonPrefixes><Prefix>{key}/</Prefix></CommonPrefixes>"
                elif key.startswith(prefix):
                    entries += f"<Contents><Key>{key}</Key><Size>{path.stat().st_size}</Size></Contents>"
        self._answer(200, f"<ListBucketResult><IsTruncated>false</IsTruncated>{entries}</ListBucketResult>".encode())

    def _answer(self, status, body=b"", headers=(), cut=False):
        self.send_response(status)
        for name, value in {**dict(headers), "Content-Length": len(body)}.items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command == "GET":
            self.close_connection |= cut
            self.entry.bytes = len(body) // (1 + cut)
            self.wfile.write(body[: self.entry.bytes])
