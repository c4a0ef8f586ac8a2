"""Downloads from a local server that answers like the Hugging Face hub."""

import hashlib
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
from huggingface_hub import constants

from adapt.checkpoint.tensor_files import resolve_model_file
from adapt.errors import InputError

CONTENT = b"weights" * 10
ERRORS = {
    "gated": (401, "GatedRepo"),
    "misspelt": (401, "RepoNotFound"),
    "empty": (404, "EntryNotFound"),
}


class HubHandler(BaseHTTPRequestHandler):
    """Selects the response by the repository's name."""

    def do_HEAD(self):
        status, error_code = ERRORS.get(self.path.split("/")[2], (200, ""))
        self.send_response(status)
        self.send_header("X-Error-Code", error_code)
        self.send_header("X-Repo-Commit", "0" * 40)
        self.send_header("ETag", hashlib.sha256(CONTENT).hexdigest())
        self.send_header("Content-Length", str(len(CONTENT)))
        self.end_headers()

    def do_GET(self):
        self.do_HEAD()
        bodies = {"dropped": b"", "altered": CONTENT.upper()}
        self.wfile.write(bodies.get(self.path.split("/")[2], CONTENT))


@pytest.fixture(autouse=True)
def serve_local_hub(tmp_path, monkeypatch):
    with HTTPServer(("127.0.0.1", 0), HubHandler) as server:
        url = f"http://127.0.0.1:{server.server_port}/{{repo_id}}/resolve/{{revision}}/{{filename}}"
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", url)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        monkeypatch.setattr("time.sleep", lambda _: None)  # between the hub client's retries
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield
        server.shutdown()


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("gated", "the repository is gated"),
        ("misspelt", "no such repository"),
        ("empty", "the repository has no such file"),
        ("dropped", "the download failed"),
        ("altered", "the checksum of"),
    ],
)
def test_failure_names_its_cause(name, cause):
    with pytest.raises(InputError, match=f"owner/{name} .* model.safetensors: {cause}"):
        resolve_model_file(f"owner/{name}", "model.safetensors")


def test_damaged_cached_file_is_downloaded_again():
    resolve_model_file("owner/model", "model.safetensors").write_bytes(CONTENT.upper())
    assert resolve_model_file("owner/model", "model.safetensors").read_bytes() == CONTENT
