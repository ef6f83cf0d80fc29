"""An S3 server on loopback, and the fixture `bucket`."""

import functools
import logging
import os
import secrets
import threading
from urllib.parse import quote

import pytest

KEY_ID = "AKIATESTKEYID"
SECRET_KEY = "wJal/rXUt+nFEMI"


class S3Server:
    """It runs on threads of this process until the process ends, and keeps objects in memory."""

    def __init__(self):
        import boto3
        from moto.server import DomainDispatcherApplication, create_backend_app
        from werkzeug.serving import make_server

        logging.getLogger("werkzeug").setLevel(logging.ERROR)
        self.refusal = None
        """A function of a request's method and path, which may give a status and an error code."""
        self._moto = DomainDispatcherApplication(create_backend_app)
        server = make_server("127.0.0.1", 0, self._answer, threaded=True)
        threading.Thread(target=server.serve_forever, daemon=True).start()
        self.endpoint = f"127.0.0.1:{server.server_port}"
        self.client = boto3.client(
            "s3",
            endpoint_url=f"http://{self.endpoint}",
            region_name="us-east-1",
            aws_access_key_id=KEY_ID,
            aws_secret_access_key=SECRET_KEY,
        )

    def _answer(self, request, start_response):
        refused = self.refusal and self.refusal(request["REQUEST_METHOD"], request["PATH_INFO"])
        if not refused:
            return self._moto(request, start_response)
        status, code = refused
        start_response(f"{status} {code}", [("Content-Type", "application/xml")])
        # A real server may quote a credential too.
        text = f"<Error><Code>{code}</Code><Message>{KEY_ID} {SECRET_KEY}</Message></Error>"
        return [text.encode()]


class S3Bucket:
    def __init__(self, server):
        self.server = server
        self.name = f"bucket-{secrets.token_hex(4)}"
        server.client.create_bucket(Bucket=self.name)

    def uri(self, path="run"):
        """It has the keys, the region and the endpoint, so that no process looks for them."""
        keys = f"{KEY_ID}:{quote(SECRET_KEY, safe='')}"
        options = f"region=us-east-1&scheme=http&endpoint_override={self.server.endpoint}"
        return f"s3://{keys}@{self.name}/{path}?{options}"

    def names(self):
        listing = self.server.client.list_objects_v2(Bucket=self.name)
        return [each["Key"] for each in listing.get("Contents", [])]

    def read(self, key):
        return self.server.client.get_object(Bucket=self.name, Key=key)["Body"].read()

    def write(self, key, data):
        self.server.client.put_object(Bucket=self.name, Key=key, Body=data)

    def delete(self, key):
        self.server.client.delete_object(Bucket=self.name, Key=key)


_server = functools.cache(S3Server)


@pytest.fixture
def bucket():
    """A new, empty bucket."""
    assert os.environ["AWS_EC2_METADATA_DISABLED"] == "true"
    made = S3Bucket(_server())
    yield made
    made.server.refusal = None
    for key in made.names():
        made.delete(key)
