"""Tells URLs from paths, and keeps credentials out of whatever is shown or stored."""

import os
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any
from urllib.parse import unquote

from shardio.errors import UsageError

HTTP_SCHEMES, S3_SCHEMES = ("http", "https"), ("s3", "s3a")
_URL = re.compile(r"(?:\w+::)*[A-Za-z][A-Za-z0-9+.-]+://")
# A password may hold a slash. Without a password, what comes before the @ is a secret only in HTTP: Azure has a
# container's name there.
_LOGIN = re.compile(r"(?i)(?:(?<=://)[^/\s:]*:(?!\d+/|:)\S*|(?:(?<=http://)|(?<=https://))[^/\s]*)@")
_QUERY = re.compile(r"""(?i)(https?://[^\s?'"]*)\?([^\s'"]*)|(://[^\s?'"]*)\?(\w+=[^\s'"]*)""")
_PUBLIC_OPTIONS = ("endpoint_url", "region_name", "profile", "host")
_SECRET_VARIABLES = ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN")


def is_url(path: object) -> bool:
    """Whether a path begins with a scheme such as s3://, or with a chain such as simplecache::s3://."""
    return isinstance(path, str) and bool(_URL.match(path))


def path_text(path: object, expected: str = "the path of a folder") -> str:
    """A local path or a remote URL, as a string. What is refused is not quoted, since it may hold credentials."""
    if not isinstance(path, str | os.PathLike):
        raise UsageError(f"expected {expected}, not a {type(path).__name__}")
    text = os.fsdecode(path)
    if not text:
        raise UsageError(f"expected {expected}, not an empty one")
    if re.match(r"(s3a?|gs|gcs|az|abfss?|https?):/(?!/)", text):
        raise UsageError("a URL needs two slashes after its colon. Give it as a str: pathlib drops one of them")
    return text.removeprefix("file://")


def add_suffix(path: str, suffix: str) -> str:
    """Extend a path or a URL. The query string of a web address stays last."""
    base, mark, query = path.partition("?") if is_url(path) and path.startswith("http") else (path, "", "")
    return base.rstrip("/") + suffix + mark + query


def redact(text: str, secrets: Iterable[str] = ()) -> str:
    """The text without the logins and query strings of its URLs, and without these secrets."""
    text = _QUERY.sub(r"\1\3", _LOGIN.sub("", text))
    for secret in sorted(secrets, key=len, reverse=True):
        # Hiding a short one inside other words would only garble the message.
        text = re.sub(re.escape(secret) if len(secret) > 7 else rf"\b{re.escape(secret)}\b", "***", text)
    return text


def secrets_of(url: str, options: Mapping[str, Any]) -> set[str]:
    """What a library or a server might quote in an error, outside of any URL."""
    found = [os.environ.get(name, "") for name in _SECRET_VARIABLES]
    for key, text in [("endpoint_url", url), *_strings("", options)]:
        if key not in _PUBLIC_OPTIONS:
            found += [text, *text.split()[-1:]]  # The last word is the token in "Bearer ...".
        found += [part for login in _LOGIN.findall(text) for part in login[:-1].split(":", 1)]
        for match in _QUERY.finditer(text):
            values = [pair.split("=", 1)[-1] for pair in (match[2] or match[4] or "").split("&")]
            found += [value for value in values if len(value) > 7]
    return {*found, *map(unquote, found)} - {""}


def _strings(key: str, value: Any) -> Iterator[tuple[str, str]]:
    """Every string in nested options, with the key that it is under."""
    if isinstance(value, str):
        yield key, value
    elif isinstance(value, Mapping):
        for inner_key, item in value.items():
            yield from _strings(inner_key, item)
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _strings(key, item)
