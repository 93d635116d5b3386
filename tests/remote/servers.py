"""S3 servers that the tests start and stop. They listen on 127.0.0.1 alone, and report to nobody."""
# mypy: ignore-errors

import json
import os
import shutil
import socket
import subprocess
import sys
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path

KEY, SECRET = "dummy-access-key", "dummy-secret-key"
NOWHERE = "http://127.0.0.1:9"  # the endpoint of a test that has no S3 server, and so asks none
WEED = shutil.which("weed") or shutil.which("weed", path=Path(__file__).parents[2] / "build" / "tools" / "bin")


def environment(endpoint):
    """Keeps an S3 client from looking anywhere else for a server or for keys."""
    return {
        "AWS_ENDPOINT_URL": endpoint,
        "AWS_ACCESS_KEY_ID": KEY,
        "AWS_SECRET_ACCESS_KEY": SECRET,
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_CONFIG_FILE": os.devnull,
        "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
        "NO_PROXY": "127.0.0.1",
        "no_proxy": "127.0.0.1",
    }


def client(endpoint):
    """A boto3 client, to look at a store from the side."""
    import boto3
    from botocore.config import Config
    from botocore.handlers import add_expect_header

    config = Config(retries={"total_max_attempts": 1}, read_timeout=20, proxies={})
    keys = {"aws_access_key_id": KEY, "aws_secret_access_key": SECRET, "region_name": "us-east-1"}
    s3 = boto3.Session(**keys).client("s3", endpoint_url=endpoint, config=config)
    # An old botocore waits for "100 Continue" even with an empty body, and then misreads the next answer.
    s3.meta.events.unregister("before-call.s3", add_expect_header)
    return s3


def free_ports(count):
    with ExitStack() as stack:
        return [stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(count)]


def seaweed(folder):
    """SeaweedFS, which checks signatures and If-None-Match."""
    names = [f"{part}.port{kind}" for part in ("s3", "master", "volume", "filer") for kind in ("", ".grpc")]
    ports = free_ports(len(names))
    user = {"name": "tests", "credentials": [{"accessKey": KEY, "secretKey": SECRET}], "actions": ["Admin"]}
    (folder / "s3.json").write_text(json.dumps({"identities": [user]}))
    options = [
        *("-ip=127.0.0.1", "-ip.bind=127.0.0.1", "-s3.ip.bind=127.0.0.1", "-master.telemetry=false"),
        *("-s3", "-s3.config=s3.json", "-s3.iam=false", "-s3.port.iceberg=0", "-s3.localSocket=s3.sock"),
        *("-filer.disableDirListing", "-filer.exposeDirectoryData=false", "-filer.localSocket=filer.sock"),
        *(f"-dir={folder}", "-volume.max=1000", "-volume.minFreeSpace=0", "-master.volumeSizeLimitMB=256"),
        *("-master.peers=none", *(f"-{name}={port}" for name, port in zip(names, ports, strict=True))),
    ]
    return _running([WEED, "-logtostderr", "server", *options], ports[0], folder)


def moto(folder):
    (port,) = free_ports(1)
    return _running([sys.executable, "-m", "moto.server", "-H", "127.0.0.1", "-p", str(port)], port, folder)


@contextmanager
def _running(command, port, folder):
    """Yields the endpoint, once the bucket named "bucket" takes writes."""
    from botocore.exceptions import BotoCoreError, ClientError

    endpoint, deadline = f"http://127.0.0.1:{port}", time.monotonic() + 120
    env = {"PATH": os.environ["PATH"], "HOME": str(folder), **environment(endpoint)}
    with (folder / "log").open("wb") as log:
        server = subprocess.Popen(command, cwd=folder, env=env, stdin=subprocess.DEVNULL, stdout=log, stderr=log)
    try:
        s3 = client(endpoint)
        while True:
            try:
                if not s3.list_buckets()["Buckets"]:
                    s3.create_bucket(Bucket="bucket")
                for _ in range(2):  # SeaweedFS takes one, and then stalls or fails the next for 15 s while it warms up
                    s3.put_object(Bucket="bucket", Key="ready", Body=b"ready")
                break
            except (BotoCoreError, ClientError):
                assert server.poll() is None and time.monotonic() < deadline, (folder / "log").read_text()[-3000:]
                time.sleep(0.2)
        yield endpoint
    finally:
        server.kill()
        server.wait()
