import os
import secrets
from dataclasses import dataclass

import pytest

from tests.remote import servers
from tests.remote.support import serve
from tests.remote.web import Web
from tests.support import sentences, write


@dataclass
class S3:
    """A fresh, empty folder at `url`. The environment points at its server."""

    endpoint: str
    prefix: str

    @property
    def url(self):
        return f"s3://bucket/{self.prefix}"

    def __post_init__(self):
        self.client = servers.client(self.endpoint)

    def put(self, name, data):
        self.client.put_object(Bucket="bucket", Key=f"{self.prefix}/{name}", Body=data)
        return f"{self.url}/{name}"

    def get(self, name):
        return self.client.get_object(Bucket="bucket", Key=f"{self.prefix}/{name}")["Body"].read()

    def delete(self, name):
        self.client.delete_object(Bucket="bucket", Key=f"{self.prefix}/{name}")

    def names(self):
        """Every file, at any depth."""
        pages = self.client.get_paginator("list_objects_v2").paginate(Bucket="bucket", Prefix=f"{self.prefix}/")
        return sorted(
            item["Key"].removeprefix(f"{self.prefix}/") for page in pages for item in page.get("Contents", [])
        )

    def upload(self, folder, name="data"):
        """Copy a local folder, as any S3 tool would."""
        for path in folder.rglob("*"):
            if path.is_file():
                self.put(f"{name}/{path.relative_to(folder)}", path.read_bytes())
        return f"{self.url}/{name}"


@pytest.fixture(autouse=True)
def cache(tmp_path_factory, monkeypatch):
    """The folder of this test's own cache. Also shuts out the machine's settings, keys and endpoints."""
    for name in [name for name in os.environ if name.startswith(("AWS_", "SHARDIO_", "FSSPEC_"))]:
        monkeypatch.delenv(name)
    home = tmp_path_factory.mktemp("cache")
    for name, value in {**servers.environment(servers.NOWHERE), "XDG_CACHE_HOME": str(home)}.items():
        monkeypatch.setenv(name, value)
    return home / "shardio" / "downloads"


@pytest.fixture(scope="session")
def seaweed_endpoint(tmp_path_factory):
    pytest.importorskip("s3fs")
    pytest.importorskip("boto3")
    if not servers.WEED:
        pytest.skip("no S3 server: SeaweedFS's weed is neither on PATH nor in build/tools/bin, where .ci/run puts it")
    with servers.seaweed(tmp_path_factory.mktemp("seaweed")) as endpoint:
        yield endpoint


@pytest.fixture(scope="session")
def moto_endpoint(tmp_path_factory):
    pytest.importorskip("s3fs")
    pytest.importorskip("moto.server")
    with servers.moto(tmp_path_factory.mktemp("moto")) as endpoint:
        yield endpoint


def _folder(endpoint, monkeypatch):
    monkeypatch.setenv("AWS_ENDPOINT_URL", endpoint)
    return S3(endpoint, secrets.token_hex(6))


@pytest.fixture
def s3(cache, seaweed_endpoint, monkeypatch):
    return _folder(seaweed_endpoint, monkeypatch)


@pytest.fixture
def moto(cache, moto_endpoint, monkeypatch):
    return _folder(moto_endpoint, monkeypatch)


@pytest.fixture(params=["s3", "moto"])
def any_s3(request):
    return request.getfixturevalue(request.param)


@pytest.fixture
def web(tmp_path_factory):
    """Serves the empty folder `web.root` at `web.url`."""
    pytest.importorskip("aiohttp")
    with Web(tmp_path_factory.mktemp("web")) as server:
        yield server


@pytest.fixture(scope="session")
def many(tmp_path_factory):
    """(folder, records): a dozen blocks in a few shards."""
    records = sentences(12_000)
    return write(tmp_path_factory.mktemp("many") / "data", records, shard_size="150KB"), records


@pytest.fixture(params=["http", "s3"])
def served(request, web, many, monkeypatch):
    """`many` on the server that fails on request, by each protocol."""
    url = serve(web, many[0])
    if request.param == "http":
        return url
    pytest.importorskip("s3fs")
    monkeypatch.setenv("AWS_ENDPOINT_URL", web.url)
    return "s3://bucket/data"
