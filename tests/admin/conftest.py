"""The REST API of the `dev` cluster."""

import json
import tomllib
import urllib.error
import urllib.request

import pytest


class Api:
    def __init__(self, folder):
        nodes = [tomllib.loads(path.read_text()) for path in sorted(folder.glob("*/node.toml"))]
        self.urls = [f"http://{node['api']}" for node in nodes]
        self.secret = tomllib.loads((folder / "client.toml").read_text())["token"]

    def call(self, method, path, body=None, secret=None):
        """The status and the parsed answer. An empty `secret` sends none."""
        secret = self.secret if secret is None else secret
        headers = {"Content-Type": "application/json"}
        if secret:
            headers["Authorization"] = f"Bearer {secret}"
        data = body if body is None or isinstance(body, bytes) else json.dumps(body).encode()
        request = urllib.request.Request(self.urls[0] + path, data, headers, method=method)
        try:
            answer = urllib.request.urlopen(request, timeout=60)
        except urllib.error.HTTPError as refusal:
            answer = refusal
        with answer:
            return answer.status, json.loads(answer.read() or "null")


@pytest.fixture(scope="session")
def api(cluster):
    return Api(cluster.folder / "d")


@pytest.fixture
def doomed_api(doomed_cluster):
    return Api(doomed_cluster.folder / "d")
