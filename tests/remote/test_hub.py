"""hf:// URLs, through huggingface_hub's own client and a mock of the Hub on 127.0.0.1."""

import hashlib
import json
import shutil
from urllib.parse import unquote

import pytest
from torch.utils.data import DataLoader

from shardio import Loader, ShardDataset, ShardReader, StorageError, write_shards
from shardio.storage.folder import open_folder
from tests.remote.support import contents
from tests.remote.web import Handler, Web, in_sequence
from tests.support import sentences, write, write_jsonl

pytestmark = pytest.mark.integration
URL, API = "hf://datasets/me/corpus/data", "/api/datasets/me/corpus"


class _HubHandler(Handler):
    """Serves one repository. As on the Hub, a download is redirected."""

    def do_GET(self):
        path = unquote(self.path.partition("?")[0])
        if path.startswith("/datasets/me/corpus/resolve/main/"):
            self.server.tokens.add(self.headers["Authorization"])
            self._send_json(None, 302, {"Location": self.server.url + path.partition("/resolve/main")[2]})
        elif path.startswith(f"{API}/tree/main"):
            folder = self.server.root / path.removeprefix(f"{API}/tree/main").strip("/")
            if folder.is_dir():
                self._send_json(list(map(self._describe, folder.iterdir())))
            else:
                self._send_json({}, 404, {"X-Error-Code": "EntryNotFound"})
        elif path.startswith(API):
            self._send_json({"id": "me/corpus"})
        else:
            super().do_GET()

    def do_POST(self):
        form = self.rfile.read(int(self.headers["Content-Length"])).decode()
        path = self.server.root / unquote(form.partition("paths=")[2].partition("&")[0])
        self._send_json([self._describe(path)] if path.exists() else [])

    def _describe(self, path):
        data = path.read_bytes() if path.is_file() else b""
        name, kind = str(path.relative_to(self.server.root)), "file" if path.is_file() else "directory"
        return {"type": kind, "path": name, "size": len(data), "oid": hashlib.sha1(data).hexdigest()}

    def _send_json(self, value, status=200, headers=None):
        body = json.dumps(value).encode()
        self.send_response(status)
        for name, text in {**(headers or {}), "Content-Length": str(len(body))}.items():
            self.send_header(name, text)
        self.end_headers()
        self.wfile.write(body)


@pytest.fixture
def hub(tmp_path_factory, monkeypatch):
    constants = pytest.importorskip("huggingface_hub.constants")
    with Web(tmp_path_factory.mktemp("hub"), handler=_HubHandler) as server:
        monkeypatch.setattr(constants, "ENDPOINT", server.url)
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        server.tokens, server.options = set(), {"storage_options": {"endpoint": server.url, "token": "dummy-token"}}
        monkeypatch.setattr(
            constants, "HUGGINGFACE_CO_URL_TEMPLATE", server.url + "/{repo_id}/resolve/{revision}/{filename}"
        )
        yield server


def test_a_rank_fetches_what_it_would_over_http_and_concurrently(hub, many, monkeypatch):
    monkeypatch.setenv("SHARDIO_CACHE", "off")
    shutil.copytree(many[0], hub.root / "data")
    options = {"batch_size": 50, "columns": ["tag_idx"], "rank": 1, "world_size": 2}
    expected = contents(Loader(ShardDataset(f"{hub.url}/data", **options)))
    bytes_over_http = hub.sent()
    hub.log.clear()
    hub.delay = 0.1
    assert contents(Loader(ShardDataset(URL, **options, **hub.options))) == expected
    assert hub.sent() <= 1.2 * bytes_over_http and hub.tokens == {"Bearer dummy-token"}
    assert in_sequence(hub.requests(r"\.shard")) <= len(hub.requests(r"\.shard")) / 2


def test_forked_workers_read_and_faults_are_survived(hub, many, caplog):
    shutil.copytree(many[0], hub.root / "data")
    hub.fail("manifest", 429, 500)
    hub.fail(r"\.shard", "cut", "flip")
    local, remote = ShardDataset(many[0], batch_size=200), ShardDataset(URL, batch_size=200, **hub.options)
    loader = DataLoader(remote.batches(), batch_size=None, num_workers=2, multiprocessing_context="fork")
    assert contents(loader) == contents(local.batches())
    assert len(caplog.messages) == 1 and "throttling" in caplog.text


def test_a_dataset_that_was_uploaded_again_is_not_taken_for_damaged(hub):
    with pytest.raises(StorageError, match="no such dataset"):
        ShardReader(URL, **hub.options)
    for records in (sentences(3), sentences(3000, seed=1)):
        shutil.rmtree(hub.root / "data", ignore_errors=True)
        write(hub.root / "data", records)
        assert list(ShardReader(URL, **hub.options)) == records


def test_a_silent_hub_times_out(hub, many, monkeypatch):
    monkeypatch.setenv("SHARDIO_TIMEOUT", "0.2")
    monkeypatch.setenv("SHARDIO_RETRIES", "0")
    shutil.copytree(many[0], hub.root / "data")
    monkeypatch.setattr(_HubHandler, "_describe", lambda handler, path: hub.closing.wait(60))
    with pytest.raises(StorageError, match="timed out"):
        ShardReader(URL, **hub.options)


def test_source_files_are_read_as_they_are_now(hub, tmp_path):
    (hub.root / "data").mkdir()
    versions = set()
    for records in ([{"a": 1}], [{"a": 2}], [{"a": 3}, {"a": 4}]):
        write_jsonl(hub.root / "data" / "a.jsonl", records)
        for source in (URL, f"{URL}/a.jsonl"):
            write_shards(source, tmp_path / "out", overwrite=True, workers=1, **hub.options)
            assert list(ShardReader(tmp_path / "out")) == records
        versions.add(open_folder(URL, **hub.options).info("a.jsonl").version)
    assert len(versions) == 3
