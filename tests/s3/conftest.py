import itertools
import json
import os
import subprocess
import threading

import boto3
import botocore.exceptions
import pytest
from relay import Relay
from rig import PORT, SECRET, cluster, wait_for

NUMBERS = itertools.count()


@pytest.fixture(scope="session")
def s3(tmp_path_factory):
    """A client that is not ours, of a server that is not."""
    folder = tmp_path_factory.mktemp("seaweedfs")
    keys = {"accessKey": "tester", "secretKey": SECRET}
    identity = {"name": "tester", "credentials": [keys], "actions": ["Admin", "Read", "Write"]}
    (folder / "s3.json").write_text(json.dumps({"identities": [identity]}))
    for name in [it for it in os.environ if it.startswith("AWS_") or it.lower().endswith("_proxy")]:
        del os.environ[name]
    os.environ.update(
        AWS_ACCESS_KEY_ID="tester",
        AWS_SECRET_ACCESS_KEY=SECRET,
        AWS_ENDPOINT_URL=f"http://127.0.0.1:{PORT}",
        AWS_CONFIG_FILE=f"{folder}/config",
        AWS_SHARED_CREDENTIALS_FILE=f"{folder}/credentials",
        AWS_EC2_METADATA_SERVICE_ENDPOINT="http://127.0.0.1:1",
    )
    flags = """server -dir=. -ip=127.0.0.1 -s3 -s3.config=s3.json -s3.port.iceberg=0 -volume.max=400
        -master.volumeSizeLimitMB=1024 -master.electionTimeout=1s
        -filer.localSocket=filer.sock -s3.localSocket=s3.sock"""
    # It puts sockets of fixed names in /tmp.
    script = 'mount --bind . /tmp && cd /tmp && exec weed "$@"'
    command = ["unshare", "--mount", "sh", "-c", script, "sh", *flags.split()]
    with (
        open(folder / "log", "w") as log,
        subprocess.Popen(command, cwd=folder, stdout=log, stderr=log) as server,
    ):
        client = boto3.client("s3", region_name="us-east-1")

        def answers():
            try:
                return client.list_buckets()
            except (botocore.exceptions.BotoCoreError, botocore.exceptions.ClientError):
                assert server.poll() is None

        try:
            wait_for("the S3 server", answers)
            yield client
        finally:
            server.kill()


@pytest.fixture
def bucket(s3):
    name = f"bucket-{next(NUMBERS)}"
    s3.create_bucket(Bucket=name)
    return name


@pytest.fixture
def locking_bucket(s3):
    name = f"locking-{next(NUMBERS)}"
    s3.create_bucket(Bucket=name, ObjectLockEnabledForBucket=True)
    return name


@pytest.fixture
def mount(s3, tmp_path):
    with cluster(tmp_path / "cluster") as point:
        yield point


@pytest.fixture
def relay(s3):
    with Relay() as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()
