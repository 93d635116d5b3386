"""URLs as the sources of a write."""

import gzip
import json
import multiprocessing
import pickle
import secrets
import sys
import warnings
import zipfile
import zlib
from collections import Counter
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

import pytest

from shardio import InputError, ShardError, ShardReader, StorageError, write_shards
from shardio.sources.parts import subparts
from tests.remote import web as web_module
from tests.remote.web import in_sequence
from tests.sources.support import FORMS, RECORDS, attempt, conll, converted, expected, jsonl, refusal, save
from tests.sources.test_executor_parts import INPUTS, LONG, contents, packed, parts, table
from tests.support import files, python

pytestmark = pytest.mark.integration
pytest.importorskip("s3fs")


@pytest.fixture
def calls(monkeypatch):
    """What this process asks of S3."""
    from aiobotocore.client import AioBaseClient

    made, call = Counter(), AioBaseClient._make_api_call

    def counted(client, name, arguments):
        made[name] += 1
        return call(client, name, arguments)

    monkeypatch.setattr(AioBaseClient, "_make_api_call", counted)
    return made


@pytest.fixture
def headers(monkeypatch):
    """Changes to the web server's headers. None leaves one out."""
    changes, send = {}, web_module.Handler.send_header

    def changed(handler, name, value):
        if name == "Content-Length":
            for added in changes.keys() - {"ETag", name}:
                send(handler, added, changes[added])
            handler.close_connection |= name in changes
        if changes.get(name, value) is not None:
            send(handler, name, changes.get(name, value))

    monkeypatch.setattr(web_module.Handler, "send_header", changed)
    return changes


def served(web, name, data):
    save(web.root / name, data)
    return f"{web.url}/{name}"


def example(number):
    return json.dumps({"token": [f"w{number}"]})


@pytest.mark.parametrize("kind", ["conll", "token_table", "small gzip files"])
def test_large_input_gives_the_bytes_that_it_gives_on_disk(s3, tmp_path, kind):
    for name, data in INPUTS[kind]().items():
        save(tmp_path / "in" / name, data)
    assert write_shards(s3.upload(tmp_path / "in"), tmp_path / "a", workers=2) == len(LONG)
    write_shards(tmp_path / "in", tmp_path / "b", workers=1)
    assert files(tmp_path / "a") == files(tmp_path / "b")


@pytest.mark.parametrize("ranges", [True, False])
def test_every_format_over_http(web, ranges):
    web.ranges = ranges
    made = [(form(RECORDS).encode(), expected(form)) for form in FORMS]
    made += [(table(form, RECORDS), RECORDS) for form in ("parquet", "file", "stream")]
    made += [(packed(data), records) for data, records in made] + [(b"", [])]
    urls = [served(web, f"{number}", data) + "?a=[1]*" for number, (data, _) in enumerate(made)]
    assert converted(*urls, "--workers", 1) == [record for _, records in made for record in records]


@pytest.mark.parametrize("ranges", [True, False])
def test_parallel_files_and_spans_over_http(web, ranges):
    web.ranges = ranges
    record = {"token": ["Hi", "Ann"], "tag": ["O", "B-PER"]}
    urls = served(web, "words", b"Hi Ann\n"), served(web, "tags", packed(b"O B-PER\n"))
    assert converted(*urls, "--parallel", "token,tag") == [record]
    export = served(web, "export", packed(jsonl([{"text": "Hi Ann", "label": [[3, 6, "PER"]]}]).encode()))
    assert converted(export, "--spans", "label") == [record]


@pytest.fixture(scope="module")
def cluttered(tmp_path_factory):
    root = tmp_path_factory.mktemp("cluttered")
    names = ["10.json", "2.json", "a/1.json", "a/b/3.json", "lang=en/4.json", "é +%20#/5.json", "[x]/6.json"]
    for number, name in enumerate([*names, ".hidden/7.json", "__MACOSX/8.json", "a/.9.json", "a/1.json.bak"]):
        save(root / name, example(number))
    others = {"README.md": "# Data", "notes.txt": "to do", "label2id.json": '{"O": 0}', "a/t.csv": "a,b\n1,2\n"}
    others |= {"a/bad.jsonl": example(20) + "\n{", "a/empty.jsonl.gz": "", "c/x.conll.gz": packed(b"a O\nb B-X\n")}
    for name, data in others.items():
        save(root / name, data)
    write_shards(RECORDS, root / "a" / "older")
    return root


PATTERNS = ["", "/", "/a", "/**", "/**/*.json", "/*/**", "/*/", "/?.json", "/*/b/*", "/[x]", "/[ac]/*.gz", "/.h*/*"]


@pytest.mark.parametrize("store", ["s3", "memory", "file"])
def test_folders_and_globs_give_the_records_and_messages_that_they_give_on_disk(request, cluttered, store):
    if store == "memory":
        import fsspec

        url = f"memory://{secrets.token_hex(4)}"
        for path in filter(lambda path: path.is_file(), cluttered.rglob("*")):
            fsspec.filesystem("memory").pipe_file(f"{url}/{path.relative_to(cluttered)}", path.read_bytes())
    else:
        url = f"file://{cluttered}" if store == "file" else request.getfixturevalue(store).upload(cluttered)
    options = "--skip-bad", "--workers", 1
    for pattern in [*PATTERNS, "/*.nothing", "/a/older", "/a/bad.jsonl"]:
        (near, ours), (far, theirs) = (attempt(f"{root}{pattern}", *options) for root in (cluttered, url))
        assert (far.exit_code, far.stderr.replace(url, str(cluttered)), theirs) == (near.exit_code, near.stderr, ours)


def test_urls_and_paths_are_read_in_the_order_given(any_s3, web, tmp_path):
    any_s3.put("in/", b"")  # as a console marks a folder
    any_s3.put("in/1.json", example(1))
    any_s3.put("in-not/9.json", example(9))
    sources = [save(tmp_path / "0.json", example(0)), f"{any_s3.url}/in", served(web, "2.json", example(2))]
    assert converted(*sources, any_s3.put("3.json", example(3))) == [json.loads(example(n)) for n in range(4)]


@pytest.mark.parametrize("pattern", ["", "/**", "/**/*", "/*"])
def test_an_output_inside_the_source_is_not_read(s3, pattern):
    s3.put("1.json", example(1))
    with warnings.catch_warnings(action="error"):
        for _ in range(2):
            assert write_shards(s3.url + pattern, f"{s3.url}/out/", overwrite=True, workers=1) == 1


def test_a_dataset_written_to_a_store_is_not_taken_for_input(s3):
    s3.put("1.json", example(1))
    write_shards(RECORDS, f"{s3.url}/older")
    for pattern in ("", "/**/*.json"):
        result, records = attempt(s3.url + pattern)
        assert records == [json.loads(example(1))] and "shardio dataset" in result.stderr
    assert "already a shardio dataset" in refusal(f"{s3.url}/older")


def test_an_object_uploaded_in_parts(any_s3):
    where = {"Bucket": "bucket", "Key": f"{any_s3.prefix}/a.jsonl"}
    where["UploadId"] = any_s3.client.create_multipart_upload(**where)["UploadId"]
    tag = any_s3.client.upload_part(**where, PartNumber=1, Body=jsonl(RECORDS))["ETag"]
    any_s3.client.complete_multipart_upload(**where, MultipartUpload={"Parts": [{"ETag": tag, "PartNumber": 1}]})
    assert converted(any_s3.url, f"{any_s3.url}/*") == 2 * RECORDS


def test_a_small_file_costs_one_request(s3, calls):
    for number in range(60):
        s3.put(f"{number % 20}/{number}.json", example(number))
    assert len(converted(s3.url, "--workers", 1)) == 60
    assert calls["GetObject"] == 60 and calls.total() <= 64


def test_small_files_are_fetched_at_once(web):
    urls = [served(web, f"{number}.json", example(number)) for number in range(60)]
    web.delay = 0.1
    assert len(converted(*urls, "--workers", 1)) == 60
    assert in_sequence(web.log) < 30  # of 180


@pytest.mark.parametrize(("kind", "ranges"), [("jsonl", False), ("jsonl", True), ("gzip", True), ("parquet", True)])
def test_a_large_file_takes_few_requests_and_is_fetched_about_once(web, kind, ranges):
    ((name, data),) = INPUTS[kind]().items()
    web.ranges = ranges
    assert converted(served(web, name, data), "--workers", 2) == LONG
    assert len(web.log) < (45 if ranges else 5)
    assert not ranges or web.sent() < 1.3 * len(data)


@pytest.mark.parametrize("kind", ["conll", "array", "parquet", "file"])
def test_a_driver_fetches_little(web, tmp_path, kind):
    ((name, data),) = INPUTS[kind]().items()
    with ThreadPoolExecutor(1) as executor:
        sent = pickle.dumps(parts(served(web, name, data), executor=executor))
    assert web.sent() < len(data) / 25 and len(sent) < 10_000
    assert contents(pickle.loads(sent)) == contents(parts(f"{web.url}/{name}"))


@pytest.mark.parametrize("ranges", [True, False])
@pytest.mark.parametrize(("coding", "pack"), [("gzip", gzip.compress), ("deflate", zlib.compress)])
def test_content_encoding(web, headers, ranges, coding, pack):
    web.ranges, headers["Content-Encoding"] = ranges, coding
    assert converted(served(web, "a.jsonl", pack(jsonl(LONG[:50]).encode()))) == LONG[:50]


def test_an_object_stored_with_a_content_encoding(any_s3):
    key, data = f"{any_s3.prefix}/a.jsonl", packed(jsonl(LONG[:50]).encode())
    any_s3.client.put_object(Bucket="bucket", Key=key, Body=data, ContentEncoding="gzip")
    assert converted(f"{any_s3.url}/a.jsonl") == LONG[:50]


@pytest.mark.parametrize("status", [204, 302, 304])
def test_an_answer_that_is_not_the_file_is_refused(web, status):
    web.fail("b.jsonl", status, forever=True)
    assert f"HTTP {status}" in refusal(served(web, "a.jsonl", example(1)), served(web, "b.jsonl", example(2)))


def test_a_server_that_gives_no_length(web, headers):
    web.ranges, headers["Content-Length"] = False, None
    assert converted(served(web, "a", conll(LONG[:50]))) == LONG[:50]


@pytest.mark.parametrize("ranges", [True, False])
def test_passing_faults_are_retried(web, ranges):
    web.ranges = ranges
    web.fail("a", *[503, "cut", "drop", "cut", None] * 3, "cut", None, "cut")
    assert converted(served(web, "a.jsonl", jsonl(LONG[:300])), "--workers", 1) == LONG[:300]


@pytest.mark.parametrize("ranges", [True, False])
def test_an_empty_download_named_as_compressed_is_bad(web, ranges):
    web.ranges = ranges
    assert "is empty" in refusal(served(web, "1.json", example(1)), served(web, "2.jsonl.gz", b""))


def test_other_file_systems(tmp_path):
    import fsspec

    name = secrets.token_hex(4)
    fsspec.filesystem("memory").pipe_file(f"{name}.json", example(1).encode())
    with zipfile.ZipFile(tmp_path / "a.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("in/a.conll", conll(RECORDS))
    assert converted(f"memory://{name}*") == [json.loads(example(1))]
    assert converted(*(f"zip://{inner}::file://{tmp_path}/a.zip" for inner in ("", "in", "in/a.conll"))) == 3 * RECORDS


def test_workers_of_an_executor_read_urls(s3, web, tmp_path):
    web.ranges = False
    s3.put("in/1.json", example(1))
    s3.put("in/2.parquet", table("parquet", RECORDS))
    urls = [f"{s3.url}/in", served(web, "a.gz", packed(conll(RECORDS).encode()))]
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as executor:
        assert write_shards(urls, tmp_path / "a", executor=executor) == 7
    write_shards(urls, tmp_path / "b")
    assert files(tmp_path / "a") == files(tmp_path / "b")


def test_a_fault_names_its_url_and_line(web):
    url = served(web, "a.jsonl", jsonl(LONG) + "{\n")
    assert f"{url}, line {len(LONG) + 1}: broken JSON" in refusal(f"{url}?signature=0123456789", "--workers", 1)


@pytest.mark.parametrize("change", ["replace", "grow", "delete"])
@pytest.mark.parametrize("count", [3, 300])
def test_a_source_that_changes_is_noticed(s3, change, count):
    data = jsonl(LONG[:count])
    (part,) = parts(s3.put("a.jsonl", data))
    if change == "delete":
        s3.delete("a.jsonl")
    else:
        s3.put("a.jsonl", data.replace("open", "shut") if change == "replace" else data * 2)
    with pytest.raises(ShardError, match="no such file" if change == "delete" else "changed while it was being read"):
        list(part.read())


def test_a_download_that_changes_before_a_retry_is_noticed(web):
    web.ranges = False
    url = served(web, "a.jsonl", jsonl(LONG))
    with ThreadPoolExecutor(1) as executor:
        (part,) = parts(url, executor=executor)
    web.fail("a", "cut")
    cut = subparts(part)
    next(cut)
    served(web, "a.jsonl", jsonl(LONG).replace("open", "shut"))
    with pytest.raises(InputError, match="changed while"):
        list(cut)


def test_keys_follow_the_version(s3, web, headers):
    def key(url):
        return [part.key() for part in parts(url)]

    first = key(s3.put("1.json", example(1)))
    assert key(s3.url) == first != key(s3.put("1.json", example(2)))
    url = served(web, "1.json", example(1))
    assert key(url) == key(url) != key(url + "?other=1")
    headers["ETag"] = None
    assert key(url) != key(url)


def test_storage_options_are_used_and_credentials_are_never_shown(web, tmp_path):
    url = served(web, "a.jsonl", jsonl(RECORDS) + "{\n").replace("//", "//user:hush-1@") + "?token=hush-2"
    options = {"headers": {"X-Key": "hush-3"}}
    found = parts(url, storage_options=options, fields="token")
    assert "hush" not in repr((found, [part.key() for part in found], contents(found)))
    for source in (url, url.replace("a.jsonl", "missing")):
        with pytest.raises(ShardError, match=web.url) as caught:
            write_shards(source, tmp_path / "out", storage_options=options)
        assert "hush" not in str(caught.getrepr(style="native"))
    assert {(request.query, request.headers["X-Key"]) for request in web.log} == {("token=hush-2", "hush-3")}


def test_a_missing_source_is_found_before_any_work(s3, tmp_path):
    with pytest.raises(StorageError, match=r"missing\.jsonl: cannot read: no such file"):
        write_shards([s3.put("1.json", example(1)), f"{s3.url}/missing.jsonl"], tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_a_missing_extra_gives_the_install_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "s3fs", None)
    assert "[s3]" in refusal("s3://unknown-bucket/a.jsonl")


def test_local_sources_do_not_import_fsspec(tmp_path):
    code = "import shardio, sys; shardio.write_shards(*sys.argv[1:]); assert 'fsspec' not in sys.modules"
    python("-c", code, save(tmp_path / "in" / "1.json", example(1)).parent, tmp_path / "out")
    assert len(ShardReader(tmp_path / "out")) == 1
