"""Every example of every page runs. A new page is found automatically."""

import os
import shutil
from contextlib import ExitStack

import pytest

from shardio import ShardReader
from tests.manual.pages import HEAVY, HEAVY_PAGES, PAGES, blocks, examples, run
from tests.remote import servers
from tests.support import ROOT, corpus


def light(page):
    return [
        (language, code) for language, code in examples(page) if not (HEAVY.search(code) or page.name in HEAVY_PAGES)
    ]


def name(page):
    return page.name


@pytest.mark.parametrize("page", PAGES, ids=name)
def test_every_block_names_its_language(page):
    assert {language for language, _ in blocks(page)} <= {"python", "sh", "text"}
    assert [code for language, code in blocks(page) if language == "text" and code.startswith("shardio ")] == []


@pytest.mark.parametrize("page", [page for page in PAGES if light(page)], ids=name)
def test_the_light_examples_run(page, folder):
    run(page, light(page))


@pytest.mark.integration
@pytest.mark.parametrize("page", [page for page in PAGES if light(page) != examples(page)], ids=name)
def test_the_whole_page_runs(page, folder, request, monkeypatch):
    from tests.distributed.launch import LOCAL

    text, addresses = "".join(code for _, code in examples(page)), {}
    with ExitStack() as stack:
        if "s3://" in text:
            serve_s3(request.getfixturevalue("moto"), folder)
        if "https://example.org" in text:
            web = request.getfixturevalue("web")
            shutil.copytree(folder / "train", web.root / "train")
            addresses["https://example.org"] = web.url
        if "tcp://10.0.0.1:8786" in text:
            addresses["tcp://10.0.0.1:8786"] = start_cluster(stack, folder, monkeypatch)
        if "tokenize(" in text:
            shrink_model(monkeypatch)
        chosen = examples(page)
        for shown, local in addresses.items():
            chosen = [(language, code.replace(shown, local)) for language, code in chosen]
        (port,) = servers.free_ports(1)
        torchrun = {"PET_MASTER_ADDR": "127.0.0.1", "PET_LOCAL_ADDR": "127.0.0.1", "PET_MASTER_PORT": str(port)}
        hub = {"HF_HUB_OFFLINE": "0"} if page.name in HEAVY_PAGES else {}  # Their commands download models.
        run(page, chosen, LOCAL | torchrun | hub)
        for converted in folder.glob("from-*"):  # These are the token files of nanoGPT and Megatron.
            assert [record["input_ids"] for record in ShardReader(converted)] == [[7, 8, 50256], [9, 50256]]


@pytest.mark.integration
@pytest.mark.timeout(1200)
@pytest.mark.filterwarnings("ignore:the tokenizer gives no piece")
@pytest.mark.parametrize("page", [ROOT / "docs" / "entities.md"], ids=name)
def test_the_guide_takes_wnut17_to_an_f1_that_its_exported_file_has_too(page, folder):
    metrics = pytest.importorskip("seqeval.metrics")
    for part in ("train", "dev"):
        shutil.copy(corpus(f"wnut17-{part}.conll"), folder)
    f1 = run(page, examples(page))["f1"]
    text = (folder / "predictions.conll").read_text()
    sentences = [[line.split("\t") for line in block.split("\n")] for block in text.strip("\n").split("\n\n")]
    true_tags, predicted = ([[row[column] for row in rows] for rows in sentences] for column in (1, 2))
    assert len(sentences) == 1009 and metrics.f1_score(true_tags, predicted) == f1 > 0.1


def serve_s3(store, folder):
    """A corpus in the bucket "bucket", and a dataset that anyone may read in "public"."""
    store.client.put_object(Bucket="bucket", Key="raw/0.jsonl.gz", Body=(folder / "raw/0.jsonl.gz").read_bytes())
    store.client.create_bucket(Bucket="public", ACL="public-read")
    for path in (folder / "train").iterdir():
        store.client.put_object(Bucket="public", Key=f"train/{path.name}", Body=path.read_bytes(), ACL="public-read")


def start_cluster(stack, folder, monkeypatch):
    pytest.importorskip("distributed")
    from tests.cluster.conftest import Cluster

    monkeypatch.setattr(servers, "NOWHERE", os.environ["AWS_ENDPOINT_URL"])  # the workers' S3 server
    (folder / "dask").mkdir()
    cluster = stack.enter_context(Cluster(folder / "dask"))
    cluster.add_worker()
    return cluster.address


def shrink_model(monkeypatch):
    """The real tokenizer, with a model that has no weights to download."""
    transformers = pytest.importorskip("transformers")
    from tests.derived.test_subwords import ROBERTA, hub, tiny_model
    from tests.loading.test_causal_models import tiny_decoder

    hub(ROBERTA)
    monkeypatch.setattr(transformers.AutoModelForTokenClassification, "from_pretrained", tiny_model)
    monkeypatch.setattr(transformers.AutoModelForCausalLM, "from_pretrained", tiny_decoder)
