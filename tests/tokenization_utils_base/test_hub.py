"""Loading by name, from a mock of the hub on loopback."""

import hashlib
import http.server
import json
import threading
import time
from urllib.parse import unquote, urlsplit

import pytest
from huggingface_hub import constants, file_download, hf_api

from collatekit import PreTrainedTokenizerFast

COMMIT = "a" * 40
TEMPLATES = {"default": "{{ a }}", "tools": "{{ b }}"}
LISTING = "additional_chat_templates"

pytestmark = pytest.mark.filterwarnings("error:Could not")


class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        name = unquote(urlsplit(self.path).path).partition("/main/")[2]
        path, body = self.server.folder / name, b""
        status = self.server.failures.get(name, self.server.failures.get("*", 200 if path.exists() else 404))
        if status is None:  # the connection drops
            return
        if status == 200 and path.is_dir():
            entries = [
                {"type": "file", "path": f"{name}/{file.name}", "size": 1, "oid": "0"} for file in path.iterdir()
            ]
            body = json.dumps(entries).encode()
        elif status == 200:
            body = path.read_bytes()
        self.send_response(status)
        self.send_header("X-Repo-Commit", COMMIT)
        self.send_header("ETag", hashlib.sha1(body).hexdigest())
        self.send_header("Content-Length", str(len(body)))
        if status == 404:
            self.send_header("X-Error-Code", "EntryNotFound")
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    do_HEAD = do_GET

    def log_message(self, *arguments):
        pass


@pytest.fixture
def hub(tokenizer, tmp_path, monkeypatch):
    tokenizer.padding_side, tokenizer.chat_template = "left", TEMPLATES
    tokenizer.save_pretrained(tmp_path / "repo")
    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.folder, server.failures = tmp_path / "repo", {}
        server.load = lambda **options: PreTrainedTokenizerFast.from_pretrained(
            "some/model", cache_dir=tmp_path / "cache", token=False, **options
        )
        address = f"http://127.0.0.1:{server.server_port}"
        template = address + "/{repo_id}/resolve/{revision}/{filename}"
        for module in (constants, file_download):  # the hub's 0.x keeps a copy in the second
            monkeypatch.setattr(module, "HUGGINGFACE_CO_URL_TEMPLATE", template, raising=False)
        assert file_download.hf_hub_url("some/model", "file").startswith(address)
        monkeypatch.setattr(hf_api.api, "endpoint", address)
        monkeypatch.setattr(time, "sleep", lambda seconds: None)  # between the hub's retries
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


@pytest.mark.parametrize("status", [403, 429, 503])
@pytest.mark.parametrize("file", ["tokenizer.json", "tokenizer_config.json", "config.json", "chat_template.jinja"])
def test_a_refusal_is_raised_with_its_cause(hub, file, status):
    hub.failures[file] = status
    with pytest.raises(OSError, match=rf"(?s)fetch {file} .*\b{status}\b") as raised:
        hub.load()
    assert raised.value.__cause__.response.status_code == status


@pytest.mark.parametrize("file", ["tokenizer_config.json", "config.json", "chat_template.jinja"])
def test_a_dropped_connection_stops_the_load_and_the_advice_loads_what_is_cached(hub, file):
    hub.failures = {file: None}
    with pytest.raises(OSError, match=rf"(?s)fetch {file}.*local_files_only"):
        hub.load()
    assert hub.load(local_files_only=True).mask_token == "[MASK]"


def test_a_file_that_is_known_to_be_absent_needs_no_connection(hub):
    hub.load()
    hub.failures["*"] = None
    with pytest.warns(UserWarning, match=f"list {LISTING}"):
        assert hub.load().chat_template == TEMPLATES


def test_files_that_do_not_exist_are_not_missed(hub):
    hub.failures = dict.fromkeys(["tokenizer_config.json", "chat_template.jinja", LISTING], 404)
    loaded = hub.load()
    assert (loaded.padding_side, loaded.mask_token, loaded.chat_template) == ("right", "[MASK]", None)


def test_what_was_loaded_once_loads_offline_and_while_the_hub_is_down(hub, monkeypatch):
    loaded = [hub.load()]
    hub.failures["*"] = 503
    with pytest.warns(UserWarning, match=f"list {LISTING}.*503"):
        loaded.append(hub.load())
    loaded.append(hub.load(local_files_only=True))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    loaded.append(hub.load())
    assert [(each.padding_side, each.chat_template) for each in loaded] == [("left", TEMPLATES)] * 4
