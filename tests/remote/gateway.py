"""A server on 127.0.0.1 that passes requests on to one other test server, as a proxy or as a store's access policy."""
# mypy: ignore-errors

from contextlib import closing
from http.client import HTTPConnection
from urllib.parse import parse_qs, unquote, urlsplit

from tests.remote.web import Handler, Web


class Gateway(Web):
    """Use it in a `with`. `refuses(method, key, listed_prefix)` picks the requests that get 403.

    With `hides_missing`, a missing key gets 403 too, as it does on S3 for a role that may not list the whole bucket.
    """

    def __init__(self, target, refuses=lambda method, key, listed_prefix: False, hides_missing=False):
        super().__init__(".", handler=_Handler)
        self.target, self.refuses, self.hides_missing = urlsplit(target).netloc, refuses, hides_missing
        self.targets = []  # The target of each request, which is a whole URL if the client takes this for a proxy.


class _Handler(Handler):
    def do_GET(self):
        gateway, url = self.server, urlsplit(self.path)
        gateway.targets.append(self.path)
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        key = unquote(url.path).removeprefix("/bucket").removeprefix("/")
        listed_prefix = parse_qs(url.query).get("prefix", [""])[0] if "list-type" in url.query else None
        if gateway.refuses(self.command, key, listed_prefix):
            return self._send_error(403, "AccessDenied")
        if status := gateway.next_fault(f"{self.command} {key}"):
            return self._send_error(status, "SlowDown")
        with closing(HTTPConnection(gateway.target)) as connection:
            connection.request(self.command, f"{url.path}?{url.query}", body, dict(self.headers))
            answer = connection.getresponse()
            content = answer.read()
        if answer.status == 404 and gateway.hides_missing and self.command in ("GET", "HEAD"):
            return self._send_error(403, "AccessDenied")
        headers = {name: answer.headers[name] for name in ("ETag", "Content-Range") if name in answer.headers}
        size = answer.headers.get("Content-Length", 0) if self.command == "HEAD" else len(content)
        return self._reply(answer.status, {**headers, "Content-Length": size}, content)

    do_HEAD = do_PUT = do_POST = do_DELETE = do_GET

    def _send_error(self, status, code):
        content = f"<Error><Code>{code}</Code><Message>{code}</Message></Error>".encode()
        self._reply(status, {"Content-Length": len(content)}, content)

    def _reply(self, status, headers, content):
        self.send_response(status)
        for name, value in headers.items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(content)
