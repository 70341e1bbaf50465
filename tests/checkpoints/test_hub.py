"""Finding models, against a mock Hub on the loopback interface."""

import hashlib
import json
import socket
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from socket import create_connection
from urllib.parse import unquote, urlsplit

import huggingface_hub
import pytest
from huggingface_hub import constants

from nextok.checkpoints.hub import locate, locate_base
from nextok.errors import NextokError

NAME = "owner/model"
COMMITS = {"main": "a" * 40, "v1": "b" * 40}
NEEDED = {
    "config.json": b'{"model_type": "gpt2"}',
    "generation_config.json": b"{}",
    "tokenizer.json": b"a tokenizer",
    "model.safetensors": b"weights",
}
GGUF = [
    *("m-BF16.gguf", "m-F16.gguf", "mmproj-F16.gguf", "m.Q4_K.gguf", "m-Q4_K_M.gguf"),
    *("Q8_0/m-Q8_0-00001-of-00002.gguf", "Q8_0/m-Q8_0-00002-of-00002.gguf"),
    *("a-Q2_K.gguf", "b-Q2_K.gguf"),
]
UNNEEDED = {"pytorch_model.bin": b"old", "onnx/config.json": b"other", "modeling.py": b"code"}


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        status, headers, body = self.server.answer(unquote(urlsplit(self.path).path))
        self.send_response(status)
        for header in (headers | {"Content-Length": len(body)}).items():
            self.send_header(*header)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    do_HEAD = do_GET

    def log_message(self, *_):
        pass


class Hub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.files = NEEDED | UNNEEDED
        self.failures = {}  # a part of a path, to the status and error code that it gets
        self.requests = []

    def answer(self, path):
        self.requests.append(path)
        for part, (status, code) in self.failures.items():
            if part in path:
                return status, {"X-Error-Code": code, "X-Error-Message": code}, b""
        if f"/{NAME}/" not in f"{path}/":
            return 401, {}, b""  # the Hub does not tell a missing model from a private one
        _, action, revision, file = [*path.partition(NAME)[2].split("/", 3), "", "", ""][:4]
        commit = COMMITS.get(revision or "main", revision)
        if commit not in COMMITS.values():
            return 404, {"X-Error-Code": "RevisionNotFound"}, b""
        if action == "tree":
            listing = [
                {"type": "file", "path": name, "size": len(body), "oid": self.digest(name)}
                for name, body in self.files.items()
            ]
            return 200, {}, json.dumps(listing).encode()
        if action != "resolve":
            return 200, {}, json.dumps({"id": NAME, "sha": commit}).encode()
        if file not in self.files:
            return 404, {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit}, b""
        return 200, {"X-Repo-Commit": commit, "ETag": self.digest(file)}, self.files[file]

    def digest(self, file):
        return hashlib.sha1(self.files[file]).hexdigest()


def point_at(port, monkeypatch):
    """Send every request to a local port, and fail the test before it can connect elsewhere."""
    endpoint = f"http://127.0.0.1:{port}"
    monkeypatch.setenv("HF_ENDPOINT", endpoint)
    # huggingface_hub derived these two from the variable when it was imported.
    template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, endpoint)
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
    monkeypatch.setattr(constants, "ENDPOINT", endpoint)

    def connect(address, *arguments, **options):
        if address != ("127.0.0.1", port):
            pytest.fail(f"a request was aimed at {address}")
        return create_connection(address, *arguments, **options)

    monkeypatch.setattr(socket, "create_connection", connect)


@pytest.fixture(autouse=True)
def hub(monkeypatch, tmp_path):
    server = Hub()
    threading.Thread(target=server.serve_forever, args=[0.01]).start()
    point_at(server.server_port, monkeypatch)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
    monkeypatch.chdir(tmp_path)
    huggingface_hub.close_session()
    yield server
    huggingface_hub.close_session()
    server.shutdown()
    server.server_close()


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def test_downloads_only_what_is_needed_and_draws_no_bars_off_a_terminal(capfd):
    assert contents(locate(NAME)) == NEEDED
    assert capfd.readouterr() == ("", "")


def test_downloads_the_shards_that_the_index_names(hub):
    index = json.dumps({"weight_map": {"a": "1.bin", "b": "2.bin", "c": "2.bin"}}).encode()
    needed = NEEDED | {"pytorch_model.bin.index.json": index, "1.bin": b"1", "2.bin": b"2"}
    del needed["model.safetensors"]
    hub.files = needed | {"training_args.bin": b"3"}
    hub.failures = {"2.bin": (403, "")}
    with pytest.raises(NextokError, match="403"):
        locate(NAME)
    hub.failures = {}
    assert contents(locate(NAME)) == needed


@pytest.mark.parametrize("revision", [None, "v1", COMMITS["v1"]])
def test_a_cached_model_needs_neither_the_network_nor_its_client(hub, revision):
    folder = locate(NAME, revision)
    assert folder.name == COMMITS["v1" if revision else "main"]
    hub.requests.clear()
    program = (
        "import sys; from nextok.checkpoints.hub import locate;"
        f"print(locate({NAME!r}, {revision!r}), 'huggingface_hub' in sys.modules)"
    )
    output = subprocess.check_output([sys.executable, "-c", program], text=True)
    assert output == f"{folder} False\n"
    assert not hub.requests


@pytest.mark.parametrize(
    ("variable", "cache"),
    [("HF_HUB_CACHE", "."), ("HF_HOME", "hub"), ("XDG_CACHE_HOME", "huggingface/hub")],
)
def test_finds_what_huggingface_hub_cached(hub, monkeypatch, tmp_path, variable, cache):
    hub.files = NEEDED | {"tokenizer_config.json": b"{}", "chat_template.jinja": b"template"}
    theirs = huggingface_hub.snapshot_download(NAME, cache_dir=tmp_path / cache)
    for other in "HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE", "HF_HOME":
        monkeypatch.delenv(other, raising=False)
    monkeypatch.setenv(variable, str(tmp_path))
    hub.requests.clear()
    assert locate(NAME).samefile(theirs)
    assert not hub.requests


@pytest.mark.parametrize("file", NEEDED)
def test_a_partial_cache_is_completed(file):
    (locate(NAME) / file).resolve().unlink()
    assert contents(locate(NAME)) == NEEDED


def test_a_cache_that_may_lack_settings_serves_with_a_notice_when_the_hub_is_down(hub, caplog):
    folder = locate(NAME)
    (folder / "generation_config.json").unlink()
    hub.failures = {"/": (503, "")}
    assert locate(NAME) == folder
    assert "generation_config.json" in caplog.text


@pytest.mark.parametrize(
    ("config", "named"),
    [({"model_type": "mamba"}, "mamba"), ({"model_type": "llama", "head_dim": 3}, "head_dim")],
)
def test_an_unsupported_model_is_refused_before_its_weights_are_fetched(hub, config, named):
    hub.files["config.json"] = json.dumps(config).encode()
    with pytest.raises(NextokError, match=named):
        locate(NAME)
    assert not any("safetensors" in path for path in hub.requests)


@pytest.mark.parametrize(
    ("name", "revision", "failures", "message"),
    [
        ("owner/modle", None, {}, "owner/modle is neither a folder nor a model.*spelling"),
        (NAME, None, {"/": (404, "")}, "is neither a folder nor a model"),
        (NAME, None, {"/": (401, "Invalid credentials in Authorization header")}, "your token"),
        (NAME, "v9", {}, "has no revision 'v9'"),
        (NAME, None, {"/resolve/": (401, "GatedRepo")}, "is gated.*HF_TOKEN"),
        (NAME, None, {"/resolve/": (403, "GatedRepo")}, "is gated.*HF_TOKEN"),
        (NAME, None, {"/": (403, "")}, r"refused access to owner/model \(403\)"),
        (NAME, None, {".safetensors": (403, "")}, r"refused access to owner/model \(403\)"),
        (NAME, None, {".safetensors": (404, "EntryNotFound")}, "lacks its file model.safetensors"),
        (NAME, None, {"/": (503, "")}, "answered 503.*later"),
    ],
)
def test_each_answer_of_the_hub_has_its_message(hub, name, revision, failures, message):
    hub.failures = failures
    with pytest.raises(NextokError, match=message):
        locate(name, revision)


@pytest.mark.parametrize("file", ["config.json", "model.safetensors"])
def test_a_repository_in_another_format(hub, file):
    hub.files = {name: body for name, body in NEEDED.items() if name != file}
    with pytest.raises(NextokError, match=f"{NAME} has (no|neither) {file}"):
        locate(NAME)


def test_no_network(monkeypatch):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        point_at(deaf.getsockname()[1], monkeypatch)
        with pytest.raises(NextokError, match="check the network, or set HF_ENDPOINT"):
            locate(NAME)


def test_offline_mode(hub, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(NextokError, match="HF_HUB_OFFLINE is set"):
        locate(NAME)
    assert not hub.requests


def test_a_cache_that_cannot_be_written(tmp_path):
    (tmp_path / "cache").touch()
    with pytest.raises(NextokError, match=r"Cannot store .* HF_HOME"):
        locate(NAME)


def test_a_folder_wins_over_a_hub_name(hub, tmp_path):
    (tmp_path / NAME).mkdir(parents=True)
    assert locate(NAME).samefile(tmp_path / NAME)
    with pytest.raises(NextokError, match="has no revisions"):
        locate(NAME, "v1")
    assert not hub.requests


def test_a_mistyped_path_names_the_folder_and_its_near_matches(hub, tmp_path):
    for name in "runs/gpt", "runs/lstm", "owner":
        (tmp_path / name).mkdir(parents=True)
    for name in "runs/gtp", "runs/GPT2", "rnus/gpt", "./runs/gtp/", f"{tmp_path}/run/gpt":
        with pytest.raises(NextokError, match=f"no folder '{name}'; did you mean .*runs/gpt[?]"):
            locate(name)
    with pytest.raises(NextokError, match=r"no folder 'runs/bert'; check the path.*the Hub"):
        locate("runs/bert")
    assert contents(locate(NAME)) == NEEDED


def test_the_weights_that_the_config_names_are_the_ones_fetched(hub):
    config = json.dumps({"model_type": "gpt2", "transformers_weights": "best.safetensors"})
    needed = NEEDED | {"config.json": config.encode(), "best.safetensors": b"better"}
    hub.files = dict(needed)
    del needed["model.safetensors"]
    assert contents(locate(NAME)) == needed
    hub.requests.clear()
    assert contents(locate(NAME)) == needed and not hub.requests


def test_what_cannot_be_a_hub_name_never_reaches_the_hub(hub, tmp_path):
    for name in "./missing", "a/b/c", "~nobody-at-all/x", "模型", "a\0", "x" * 5000, tmp_path / "x":
        with pytest.raises(NextokError, match="There is no folder"):
            locate(name)
    (tmp_path / "model.safetensors").touch()
    with pytest.raises(NextokError, match="is a file"):
        locate("model.safetensors")
    for name in "", None, 3:
        with pytest.raises(NextokError, match="is not a model"):
            locate(name)
    for revision in "", "../x", "/x", 3:
        with pytest.raises(NextokError, match="is not a revision"):
            locate(NAME, revision)
    assert not hub.requests


@pytest.mark.parametrize(
    ("quantisation", "chosen"),
    [
        ("F16", ["m-F16.gguf"]),
        ("q4_k", ["m.Q4_K.gguf"]),
        ("Q8_0", [file for file in GGUF if "Q8_0" in file]),
        ("a-Q2_K.gguf", ["a-Q2_K.gguf"]),
    ],
)
def test_a_gguf_file_is_chosen_by_its_ending_and_then_cached(quantisation, chosen, hub):
    hub.files = {file: file.encode() for file in GGUF}
    path = locate(f"{NAME}:{quantisation}")
    assert sorted(contents(path.parent).values()) == [file.encode() for file in chosen]
    hub.requests.clear()
    assert locate(f"{NAME}:{quantisation}") == path
    assert not hub.requests


@pytest.mark.parametrize(
    ("ending", "message"),
    [
        ("", "holds GGUF files; choose one, as in owner/model:Q4_K_M"),
        (":Q5_K", "no GGUF file for Q5_K.* one of Q8_0, Q2_K, BF16, F16, Q4_K_M, Q4_K"),
        (":Q2_K", "several GGUF files.* a-Q2_K.gguf, b-Q2_K.gguf"),
    ],
)
def test_a_choice_of_gguf_that_fails_lists_the_others(ending, message, hub):
    hub.files = dict.fromkeys(GGUF, b"")
    with pytest.raises(NextokError, match=message):
        locate(NAME + ending)


def test_an_adapter_is_downloaded_once_without_its_training_files(hub, tmp_path):
    base = tmp_path / "base"
    base.mkdir()
    settings = json.dumps({"base_model_name_or_path": str(base)}).encode()
    needed = {"adapter_config.json": settings, "adapter_model.safetensors": b"weights"}
    hub.files = needed | {"training_args.bin": b"a pickle"}
    folder = locate(NAME)
    assert {path.name: path.read_bytes() for path in folder.iterdir()} == needed
    hub.requests.clear()
    assert (locate(NAME), locate_base(folder), hub.requests) == (folder, base, [])
