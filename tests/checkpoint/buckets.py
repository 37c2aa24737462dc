"""An S3 server on loopback: moto's, behind a layer that counts requests, and fails or holds chosen ones."""

import logging
import os
import secrets
import threading

import pytest

KEY, SECRET = "AKIATESTKEY12345", "a-very/secret+value"


class Server:
    def __init__(self):
        moto = pytest.importorskip("moto.moto_server.werkzeug_app")
        pytest.importorskip("s3fs")
        from werkzeug.serving import make_server

        logging.getLogger("werkzeug").setLevel(logging.ERROR)
        self._app = moto.create_backend_app("s3")
        self._server = make_server("127.0.0.1", 0, self._serve, threaded=True)
        threading.Thread(target=self._server.serve_forever, daemon=True).start()
        self.variables = {
            "AWS_ENDPOINT_URL": f"http://127.0.0.1:{self._server.port}",
            "AWS_ACCESS_KEY_ID": KEY,
            "AWS_SECRET_ACCESS_KEY": SECRET,
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_MAX_ATTEMPTS": "1",
        }
        self.reset()

    def reset(self):
        """`interfere(method, path)` may wait, or return an HTTP status and S3's code for it."""
        self.interfere = lambda method, path: None
        self.uploaded, self.downloaded = 0, 0

    def _serve(self, environ, start_response):
        method, path = environ["REQUEST_METHOD"], f"{environ['PATH_INFO']}?{environ['QUERY_STRING']}"
        if refusal := self.interfere(method, path):
            environ["wsgi.input"].read(int(environ.get("CONTENT_LENGTH") or 0))
            start_response(refusal[0], [("Content-Type", "application/xml")])
            return [f"<Error><Code>{refusal[1]}</Code><Message>No, {KEY}</Message></Error>".encode()]
        body = b"".join(self._app(environ, start_response))
        if ".safetensors" in path:
            self.uploaded += int(environ.get("CONTENT_LENGTH") or 0)
            self.downloaded += len(body) * (method == "GET")
        return [body]

    def bucket(self):
        name = secrets.token_hex(8)
        assert self._app.test_client().put(f"/{name}").status_code == 200
        return f"s3://{name}/runs/lr=[1e-3]"

    def close(self):
        self._server.shutdown()


def connect(variables):
    """In a rank of the pool."""
    os.environ.update(variables)
