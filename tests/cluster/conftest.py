import os
import subprocess
import sys
from contextlib import ExitStack

import pytest

from tests.remote import servers
from tests.remote.conftest import cache, s3, seaweed_endpoint  # noqa: F401 - fixtures
from tests.support import ROOT


class Cluster(ExitStack):
    """A scheduler and worker processes, whose working folder is not the tests'."""

    def __init__(self, folder):
        super().__init__()
        self.folder, self.log = folder, folder / "log"
        self.scheduler, self.address = self._start()

    def add_worker(self):
        return self._start(self.address)[0]

    def _start(self, *arguments):
        env = {"PATH": os.environ["PATH"], "HOME": str(self.folder), "TMPDIR": str(self.folder)}
        env |= {**servers.environment(servers.NOWHERE), "PYTHONPATH": str(ROOT)}
        with self.log.open("ab") as log:
            command = [sys.executable, "-m", "tests.cluster.node", *arguments]
            node = subprocess.Popen(
                command, cwd=self.folder, env=env, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=log
            )
        self.enter_context(node)
        self.callback(node.kill)
        address = node.stdout.readline().decode().strip()
        assert address.startswith("tcp://127.0.0.1:"), self.log.read_text()
        return node, address


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    """With two workers, in `workers`."""
    pytest.importorskip("distributed")
    with Cluster(tmp_path_factory.mktemp("dask")) as cluster:
        cluster.workers = [cluster.add_worker(), cluster.add_worker()]
        yield cluster
