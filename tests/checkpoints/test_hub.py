"""Finding models, against a mock Hub on the loopback interface."""

import json
import os
import shutil
import socket
import subprocess
import sys
import time
from pathlib import Path

import huggingface_hub
import pytest
from checkpoints.mock_hub import COMMITS, NAME, Hub
from huggingface_hub import constants

import nextok
from nextok.checkpoints.hub import locate, locate_base
from nextok.cli.main import main
from nextok.errors import NextokError

NEEDED = {
    "config.json": b'{"model_type": "gpt2"}',
    "generation_config.json": b"{}",
    "tokenizer.json": b"a tokenizer",
    "model.safetensors": bytes(range(251)),
}
GGUF = [
    *("m-BF16.gguf", "m-F16.gguf", "mmproj-F16.gguf", "m.Q4_K.gguf", "m-Q4_K_M.gguf"),
    *("Q8_0/m-Q8_0-00001-of-00002.gguf", "Q8_0/m-Q8_0-00002-of-00002.gguf"),
    *("a-Q2_K.gguf", "b-Q2_K.gguf"),
]
UNNEEDED = {"pytorch_model.bin": b"old", "onnx/config.json": b"other", "modeling.py": b"code"}
FIXTURE = Path(__file__).parent.parent / "fixtures/neural-v1-lstm"
WEIGHTS = "GET .*model.safetensors"


@pytest.fixture(autouse=True)
def hub(monkeypatch, tmp_path):
    def resolve(host, *arguments, real=socket.getaddrinfo, **options):
        if host != "127.0.0.1":  # fail the test before it can connect
            pytest.fail(f"a request was aimed at {host}")
        return real(host, *arguments, **options)

    monkeypatch.setattr(socket, "getaddrinfo", resolve)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("HF_TOKEN", "hf_secret")
    for name in "OFFLINE", "DISABLE_XET", "DISABLE_IMPLICIT_TOKEN":
        monkeypatch.setattr(constants, f"HF_HUB_{name}", False)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
    monkeypatch.setattr(constants, "DOWNLOAD_CHUNK_SIZE", 16)  # so that a cut leaves something
    monkeypatch.chdir(tmp_path)
    with Hub(NEEDED | UNNEEDED) as server:
        monkeypatch.setenv("HF_ENDPOINT", server.url)
        yield server


@pytest.fixture(params=["hub", "mirror"])
def either(request, hub):
    """Runs a test again with only `resolve` URLs."""
    hub.is_mirror = request.param == "mirror"


@pytest.fixture(autouse=True)
def waits(monkeypatch):
    """The seconds that would have been slept."""
    monkeypatch.setattr(time, "sleep", (slept := []).append)
    return slept


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.mark.usefixtures("either")
def test_downloads_only_what_is_needed_and_draws_no_bars_off_a_terminal(capfd):
    assert contents(locate(NAME)) == NEEDED
    assert capfd.readouterr() == ("", "")


@pytest.mark.usefixtures("either")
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
@pytest.mark.usefixtures("either")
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
    theirs = huggingface_hub.snapshot_download(NAME, cache_dir=tmp_path / cache, endpoint=hub.url)
    for other in "HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE", "HF_HOME":
        monkeypatch.delenv(other, raising=False)
    monkeypatch.setenv(variable, str(tmp_path))
    hub.requests.clear()
    assert locate(NAME).samefile(theirs)
    assert not hub.requests


@pytest.mark.parametrize("file", NEEDED)
@pytest.mark.usefixtures("either")
def test_a_partial_cache_is_completed(file):
    (locate(NAME) / file).resolve().unlink()
    assert contents(locate(NAME)) == NEEDED


def test_a_cache_that_may_lack_settings_serves_at_once_when_the_hub_is_down(hub, waits, caplog):
    folder = locate(NAME)
    (folder / "generation_config.json").unlink()
    hub.failures = {"/": (503, "")}
    assert locate(NAME) == folder
    assert "generation_config.json" in caplog.text and not waits


@pytest.mark.parametrize(
    ("config", "named"),
    [({"model_type": "mamba"}, "mamba"), ({"model_type": "llama", "head_dim": 3}, "head_dim")],
)
@pytest.mark.usefixtures("either")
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
    ],
)
def test_each_answer_of_the_hub_has_its_message(hub, waits, name, revision, failures, message):
    hub.failures = failures
    with pytest.raises(NextokError, match=message):
        locate(name, revision)
    assert not waits


def test_each_answer_of_a_mirror_has_its_message(hub):
    hub.is_mirror = True
    with pytest.raises(NextokError, match="owner/modle is neither a folder nor a model"):
        locate("owner/modle")
    with pytest.raises(NextokError, match="check the spelling and the revision 'v9'"):
        locate(NAME, "v9")
    hub.failures = {"/resolve/": (403, "GatedRepo")}
    with pytest.raises(NextokError, match="is gated"):
        locate(NAME)
    hub.failures = {"/": (200, "")}  # as from a network's page for signing in
    with pytest.raises(NextokError, match="does not send the Hub's X-Repo-Commit"):
        locate(NAME)


@pytest.mark.parametrize("file", ["config.json", "model.safetensors"])
@pytest.mark.usefixtures("either")
def test_a_repository_in_another_format(hub, file):
    hub.files = {name: body for name, body in NEEDED.items() if name != file}
    unknown = hub.is_mirror and file == "config.json"
    with pytest.raises(NextokError, match="nor a model" if unknown else f"has (no|neither) {file}"):
        locate(NAME)


def test_no_network(monkeypatch, waits):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        monkeypatch.setenv("HF_ENDPOINT", f"http://127.0.0.1:{deaf.getsockname()[1]}")
        with pytest.raises(NextokError, match="check the network, or set HF_ENDPOINT"):
            locate(NAME)
    assert waits == [1, 2, 4]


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


@pytest.mark.usefixtures("either")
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


@pytest.mark.usefixtures("either")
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


def test_a_cached_adapter_is_merged_offline(hub, monkeypatch, capsys):
    base = shutil.copytree(FIXTURE.with_name("neural-v1-classic"), Path("base").absolute())
    Path("pairs.tsv").write_text("source\ttarget\n" + "a b\tb a\nb\ta\n" * 100)
    tuned = nextok.train("pairs.tsv", from_model=str(base), lora_rank=2, steps=1, out="adapter")
    hub.files = {path.name: path.read_bytes() for path in Path("adapter").glob("adapter_*")}
    hub.files["modules.json"] = b"[]"  # which is downloaded only when it is needed
    locate(NAME)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert main(["export", NAME, "merged"]) == 0
    assert "sentence-transformers are left out" in capsys.readouterr().err
    ours, merged = (each.score("b", context="a") for each in (tuned, nextok.load("merged")))
    assert merged.logprob == pytest.approx(ours.logprob, abs=1e-4)


def test_a_gguf_file_on_a_mirror_is_found_by_a_usual_name_or_a_whole_one(hub):
    usual = {"q4_k_m": "model-Q4_K_M.gguf", "F16": "model.f16.gguf", "other": "other.gguf"}
    hub.files = {file: file.encode() for file in (*GGUF, *usual.values())}
    hub.is_mirror = True
    for ending, file in usual.items():
        assert locate(f"{NAME}:{ending}").read_bytes() == file.encode()
    with pytest.raises(NextokError, match=r"no model-Q8_0.gguf.*whole name after the colon"):
        locate(f"{NAME}:Q8_0")
    first = locate(f"{NAME}:Q8_0/m-Q8_0-00002-of-00002.gguf")
    assert first.name == "m-Q8_0-00001-of-00002.gguf" and len(contents(first.parent)) == 2
    hub.requests.clear()
    assert locate(f"{NAME}:Q8_0") == first and not hub.requests
    with pytest.raises(NextokError, match="did not list"):
        locate(f"{NAME}:a/../m-BF16.gguf")
    assert not any("BF16" in request for request in hub.requests)


@pytest.mark.usefixtures("either")
def test_a_template_and_embedding_modules_arrive(hub):
    folder = shutil.copytree(FIXTURE, Path("local"))
    (folder / "chat_template.jinja").write_text("{{ messages[0].content }} the")
    (folder / "1_Pooling").mkdir()
    (folder / "1_Pooling/config.json").write_text('{"pooling_mode": "max"}')
    modules = {"Transformer": "", "Pooling": "1_Pooling", "Normalize": "2_Normalize"}
    entries = [{"type": f"sentence_transformers.{k}", "path": v} for k, v in modules.items()]
    (folder / "modules.json").write_text(json.dumps(entries))
    files = filter(Path.is_file, folder.rglob("*"))
    hub.files = {file.relative_to(folder).as_posix(): file.read_bytes() for file in files}

    def results(name):
        model = nextok.load(name)
        answer = model.generate([{"role": "user", "content": "a cat"}], max_new_tokens=3)
        return answer.text, model.embed("a cat", pooling="auto").tolist()

    assert results(NAME) == results(folder)
    hub.requests.clear()
    assert results(NAME) == results(folder) and not hub.requests


@pytest.mark.parametrize("status", [200, 401, 403, 404, 429, 501, 502])
def test_a_listing_that_fails_is_done_without(hub, waits, status):
    hub.failures = {"/api/": (status, "")}
    assert contents(locate(NAME)) == NEEDED and not waits


@pytest.mark.usefixtures("either")
@pytest.mark.parametrize("fault", [429, 500, 502, 503, 504, "drop"])
@pytest.mark.parametrize("request_", ["HEAD", "HEAD .*tokenizer.json", WEIGHTS])
def test_a_passing_fault_is_retried(hub, waits, request_, fault):
    hub.faults = {request_: [fault, fault]}
    assert contents(locate(NAME)) == NEEDED
    assert len(waits) == 2


@pytest.mark.parametrize("status", [429, 503])
def test_a_lasting_fault_ends_after_four_tries(hub, waits, status, caplog):
    hub.failures = {"/": (status, "")}
    with pytest.raises(NextokError, match=f"answered {status}.*later"):
        locate(NAME)
    assert waits == [1, 2, 4] and len(hub.requests) == 4
    assert f"(status {status}); trying again in 4 s" in caplog.text


def test_retry_after_is_obeyed_up_to_a_minute(hub, waits):
    hub.faults, hub.retry_after = {"HEAD": [429]}, 3600
    with pytest.raises(NextokError, match=r"answered 429.*again in 3600 s"):
        locate(NAME)
    hub.faults, hub.retry_after = {"HEAD": [429]}, 17
    assert contents(locate(NAME)) == NEEDED
    assert waits == [17]


def test_a_server_that_never_answers(hub, waits, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_ETAG_TIMEOUT", 0.05)
    hub.faults = {"": ["silence"] * 9}
    with pytest.raises(NextokError, match=r"timed out.*check the network"):
        locate(NAME)
    assert waits == [1, 2, 4]


@pytest.mark.parametrize(
    ("request_", "fault"), [("", "silence"), (WEIGHTS, "silence"), (WEIGHTS, "stall")]
)
def test_a_passing_silence_is_retried(hub, monkeypatch, request_, fault):
    timeout = "HF_HUB_DOWNLOAD_TIMEOUT" if request_ else "HF_HUB_ETAG_TIMEOUT"
    (locate(NAME) / "model.safetensors").resolve().unlink()
    # Only the request that gets no answer has a short timeout, so a slow machine changes nothing.
    monkeypatch.setattr(constants, timeout, 0.2)
    monkeypatch.setattr(time, "sleep", lambda _: setattr(constants, timeout, 60))
    hub.faults = {request_: [fault]}
    assert contents(locate(NAME)) == NEEDED
    assert getattr(constants, timeout) == 60


@pytest.fixture(params=["links", "no links"])
def any_cache(request, monkeypatch):
    """Windows lets few users make symbolic links."""

    def refuse(*_, **__):
        raise OSError("A required privilege is not held by the client")

    if request.param == "no links":
        monkeypatch.setattr(os, "symlink", refuse)


@pytest.mark.usefixtures("any_cache")
@pytest.mark.filterwarnings("error:.*symlinks")
@pytest.mark.parametrize("has_ranges", [True, False])
@pytest.mark.parametrize("fault", ["cut", "short"])
def test_a_download_that_is_cut_ends_whole(hub, fault, has_ranges):
    hub.faults, hub.has_ranges = {WEIGHTS: [fault]}, has_ranges
    folder = locate(NAME)
    assert contents(folder) == NEEDED and not hub.faults[WEIGHTS]
    hub.requests.clear()
    assert locate(NAME) == folder and not hub.requests


@pytest.mark.usefixtures("any_cache")
@pytest.mark.parametrize("fault", ["cut", "short"])
def test_a_download_that_never_completes_leaves_no_file(hub, tmp_path, fault):
    hub.faults = {WEIGHTS: [fault] * 99}
    with pytest.raises(NextokError, match="cannot be downloaded"):
        locate(NAME)
    assert not list(tmp_path.rglob("model.safetensors"))
    hub.faults = {}
    assert contents(locate(NAME)) == NEEDED


@pytest.mark.usefixtures("any_cache")
def test_a_truncated_file_in_the_cache_is_named_and_its_remedy_works(hub):
    hub.files = contents(FIXTURE)
    stored = (locate(NAME) / "model.safetensors").resolve()
    os.truncate(stored, stored.stat().st_size - 8)
    with pytest.raises(NextokError, match=r"model.safetensors is truncated.*delete"):
        nextok.load(NAME)
    stored.unlink()
    assert nextok.load(NAME).score("a").logprob == nextok.load(FIXTURE).score("a").logprob


def test_a_mirror_is_not_bypassed_by_xet(hub):
    pytest.importorskip("hf_xet")
    hub.offers_xet = True
    assert contents(locate(NAME)) == NEEDED
    assert not any("xet" in request for request in hub.requests)
    # Left to itself, the library does ask where Xet's servers are, which the mock does not say.
    with pytest.raises(Exception, match="404"):
        huggingface_hub.hf_hub_download(NAME, "config.json", cache_dir="other", endpoint=hub.url)
    assert "xet" in hub.requests[-1]


@pytest.mark.parametrize("offers_xet", [False, True])
def test_the_token_goes_only_to_the_endpoint(hub, offers_xet, caplog):
    with Hub(hub.files) as storage:
        hub.storage, hub.offers_xet = storage, offers_xet
        storage.faults, storage.failures = {WEIGHTS: ["cut"]}, {"HEAD": (403, "")}
        assert contents(locate(NAME)) == NEEDED
    assert (hub.tokens, storage.tokens) == ({"Bearer hf_secret"}, {None})
    assert "hf_secret" not in caplog.text


def test_the_token_can_be_withheld_from_a_mirror(hub, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
    assert contents(locate(NAME)) == NEEDED and hub.tokens == {None}
