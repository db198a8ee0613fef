"""Finding models on disk, at URLs and on Hugging Face. The servers here are local."""

import gzip
import hashlib
import os
import socket
import subprocess
import sys
import threading
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import huggingface_hub
import numpy as np
import onnx
import pytest
from onnx import numpy_helper

import anygpu
from anygpu import sources
from anygpu.sources import fetch_sibling, resolve
from anygpu.support import downloads

CONTENT = bytes(range(256)) * 3000


class Handler(BaseHTTPRequestHandler):
    """Answers as a file server does, with the headers that Hugging Face's client needs."""

    def do_GET(self):
        self.server.requests.append(self.path)
        mishaps = self.server.mishaps[self.path]
        mishap = mishaps.pop(0) if mishaps else None
        content = self.server.files.get(self.path)
        if mishap == "stall":
            self.server.closing.wait(10)
        elif isinstance(mishap, int):
            self.reply(mishap)
        elif content is None:
            self.reply(404, {"X-Error-Code": "EntryNotFound"})
        elif isinstance(content, str):
            self.reply(302, {"Location": content})
        else:
            content = gzip.compress(content) if self.server.encoding == "gzip" else content
            headers = {
                "Content-Length": len(content),
                "Content-Type": "text/html" if content.startswith(b"<html") else "application/octet-stream",
                "ETag": f'"{hashlib.sha256(content).hexdigest()}"',
                "X-Repo-Commit": "a" * 40,
            }
            if self.server.encoding:
                headers["Content-Encoding"] = self.server.encoding
            if mishap == "cut unannounced":
                del headers["Content-Length"]
                content = content[:-20]
            self.reply(200, headers)
            if self.command == "GET":
                self.wfile.write(content[:1000] if mishap == "cut" else content)

    do_HEAD = do_GET

    def reply(self, status, headers=None):
        self.send_response(status)
        for name, value in (headers or {}).items():
            self.send_header(name, str(value))
        self.end_headers()

    def log_message(self, *_):
        pass


class Server(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.files = {"/model.onnx": CONTENT}
        self.mishaps = defaultdict(list)
        self.requests = []
        self.encoding = None
        self.closing = threading.Event()


@pytest.fixture
def server():
    with Server() as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.closing.set()
        server.shutdown()


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setattr(sources, "download_folder", lambda: tmp_path / "cache")
    monkeypatch.setattr(downloads, "RETRIES", downloads.RETRIES.new(backoff_factor=0))
    return tmp_path / "cache"


def files_in(folder):
    return [path for path in folder.rglob("*") if path.is_file()]


def model_with_external_data(folder):
    """The bytes of y = x + [0, 1, ...], and of its weights, which it looks for in data/weights.bin."""
    model = onnx.parser.parse_model(
        '<ir_version: 9, opset_import: ["": 17]> add (float[8] x) => (float[8] y) { y = Add(x, w) }'
    )
    model.graph.initializer.append(numpy_helper.from_array(np.arange(8, dtype=np.float32), "w"))
    (folder / "data").mkdir()
    onnx.save(model, folder / "add.onnx", save_as_external_data=True, location="data/weights.bin", size_threshold=0)
    return (folder / "add.onnx").read_bytes(), (folder / "data/weights.bin").read_bytes()


@pytest.mark.parametrize("kind", [bytes, bytearray, memoryview])
def test_bytes_pass_through(kind):
    result = resolve(kind(b"model"))
    assert type(result) is bytes
    assert result == b"model"


def test_a_path_may_start_at_home(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("USERPROFILE", str(tmp_path))
    (tmp_path / "model.onnx").touch()
    assert resolve("~/model.onnx") == resolve(Path("~/model.onnx")) == tmp_path / "model.onnx"


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("absent.onnx", '"absent.onnx": no such file'),
        ("", "empty"),
        ("a\0b", "null"),
        ("x" * 5000, "too long"),
        ("hf://owner/repo", "Expected hf://owner/repo/path/file"),
        ("hf://owner/repo/../model.onnx", "Expected hf://owner/repo/path/file"),
        ("hf://models/owner/repo", "Expected hf://owner/repo/path/file"),
        ("hf://owner/repo@refs/pr/3", "Expected hf://owner/repo/path/file"),
        ("hf://buckets/owner/bucket/model.onnx", "Expected hf://owner/repo/path/file"),
        ("https:///model.onnx", "expected https://host/file"),
        ("https://127.0.0.1:port/model.onnx", "expected https://host/file"),
        ("file:///model.onnx", "expected https://host/file"),
    ],
    ids=lambda value: value[:30],
)
def test_a_bad_source_is_explained(source, message):
    with pytest.raises(anygpu.ModelError, match=message):
        resolve(source)


def test_other_types_are_refused():
    with pytest.raises(anygpu.InputError, match="not int"):
        resolve(3)


def test_a_url_is_downloaded_once(server, cache):
    path = resolve(f"{server.url}/model.onnx")
    assert path.read_bytes() == CONTENT
    assert resolve(f"{server.url}/model.onnx#part") == path
    assert files_in(cache) == [path]
    assert server.requests == ["/model.onnx"]


def test_files_of_the_same_name_stay_apart(server):
    server.files["/other/model.onnx"] = b"other"
    first, second = resolve(f"{server.url}/model.onnx"), resolve(f"{server.url}/other/model.onnx")
    assert (first.read_bytes(), second.read_bytes()) == (CONTENT, b"other")


@pytest.mark.parametrize("name", ["..%2F..%2Fup.onnx", "%2E%2E", "", "a%20b%1B.onnx", "x" * 400], ids=len)
def test_odd_names_stay_in_the_cache(server, cache, name):
    server.files[f"/{name}"] = server.files["/.."] = server.files["/"] = b"model"
    path = resolve(f"{server.url}/{name}")
    assert path.resolve().parent.parent == cache.resolve()
    assert path.name.isprintable()
    assert path.read_bytes() == b"model"


def test_simultaneous_downloads_agree(server, cache):
    with ThreadPoolExecutor(4) as pool:
        contents = list(pool.map(lambda url: resolve(url).read_bytes(), [f"{server.url}/model.onnx"] * 4))
    assert contents == [CONTENT] * 4
    assert len(files_in(cache)) == 1


def test_passing_failures_are_retried(server):
    server.mishaps["/model.onnx"] = [503, "cut"]
    assert resolve(f"{server.url}/model.onnx").read_bytes() == CONTENT
    assert len(server.requests) == 3


@pytest.mark.parametrize(
    ("mishap", "message"), [("cut", "1000 bytes read, 767000 more"), ("stall", "timed out"), (503, "503")]
)
def test_a_failed_download_leaves_nothing(server, cache, monkeypatch, mishap, message):
    if mishap == "stall":
        monkeypatch.setattr(downloads, "TIMEOUT_SECONDS", 0.1)
    server.mishaps["/model.onnx"] = [mishap] * 3
    with pytest.raises(anygpu.ModelError, match=f"model.onnx.*{message}"):
        resolve(f"{server.url}/model.onnx")
    assert files_in(cache) == []


def test_a_missing_file_is_not_retried_and_the_query_is_not_shown(server):
    with pytest.raises(anygpu.ModelError, match=r'absent\.onnx": the server answered 404'):
        resolve(f"{server.url}/absent.onnx?token=secret")
    assert server.requests == ["/absent.onnx?token=secret"]


@pytest.mark.parametrize(("content", "message"), [(b"<html>Sign in</html>", "web page"), (b"", "empty")])
def test_what_cannot_be_a_model_is_not_kept(server, cache, content, message):
    server.files["/model.onnx"] = content
    with pytest.raises(anygpu.ModelError, match=message):
        resolve(f"{server.url}/model.onnx")
    assert files_in(cache) == []


def test_a_refused_connection_is_explained():
    with socket.socket() as not_listening:
        not_listening.bind(("127.0.0.1", 0))
        with pytest.raises(anygpu.ModelError, match="cannot download"):
            resolve(f"http://127.0.0.1:{not_listening.getsockname()[1]}/model.onnx")


def test_an_unwritable_cache_is_named(server, cache):
    cache.touch()
    with pytest.raises(anygpu.ModelError, match=r' to ".*cache'):
        resolve(f"{server.url}/model.onnx")


def test_plain_http_is_only_for_loopback(server, monkeypatch):
    monkeypatch.setattr(sources, "_is_loopback", lambda url: False)
    with pytest.raises(anygpu.ModelError, match="Use https"):
        resolve(f"{server.url}/model.onnx")
    assert server.requests == []


@pytest.mark.parametrize(
    ("host", "expected"),
    [("localhost", True), ("127.0.0.1", True), ("[::1]", True), ("localhost.invalid", False), ("192.0.2.1", False)],
)
def test_loopback_is_recognised(host, expected):
    assert sources._is_loopback(f"http://{host}:8000/model.onnx") is expected


def test_redirects_are_followed_but_not_to_plain_http_elsewhere(server, monkeypatch):
    server.files.update({"/near": "/model.onnx", "/far": "/elsewhere", "/elsewhere": b"model"})
    monkeypatch.setattr(sources, "_is_loopback", lambda url: not url.endswith("/elsewhere"))
    assert resolve(f"{server.url}/near").read_bytes() == CONTENT
    with pytest.raises(anygpu.ModelError, match="not https"):
        resolve(f"{server.url}/far")
    assert "/elsewhere" not in server.requests


def test_progress_is_shown_on_a_terminal(server, monkeypatch, capsys):
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TTY_COMPATIBLE", "1")
    monkeypatch.setenv("COLUMNS", "120")
    resolve(f"{server.url}/model.onnx")
    printed = capsys.readouterr()
    assert 'Downloading "model.onnx"' in printed.err
    assert printed.out == ""


def test_a_sibling_lands_beside_the_model(server):
    server.files.update({"/v1/model.onnx?key=1": b"model", "/v1/data/a%20b.bin?key=1": b"weights"})
    url = f"{server.url}/v1/model.onnx?key=1"
    fetch_sibling(url, "data/a b.bin")
    assert (resolve(url).parent / "data" / "a b.bin").read_bytes() == b"weights"


@pytest.mark.parametrize("path", ["../up.bin", "a/../../up.bin", "/root.bin", "..\\up.bin", "C:weights.bin", "", "."])
def test_a_sibling_may_not_leave_the_folder(server, path):
    with pytest.raises(anygpu.ModelError, match="not inside the model's folder"):
        fetch_sibling(f"{server.url}/model.onnx", path)
    assert server.requests == []


@pytest.mark.parametrize("source", ["model.onnx", Path("model.onnx"), b"model"])
def test_local_models_have_nothing_to_fetch(source, cache):
    fetch_sibling(source, "weights.bin")
    assert not cache.exists()


def test_a_remote_model_with_external_data_runs(remote):
    assert_adds(remote)


@pytest.fixture
def remote(server, tmp_path):
    """The URL of a model with external data."""
    server.files["/add.onnx"], server.files["/data/weights.bin"] = model_with_external_data(tmp_path)
    return f"{server.url}/add.onnx"


def assert_adds(url):
    with anygpu.load(url, device="numpy") as model:
        np.testing.assert_array_equal(model(np.ones(8, np.float32)), np.arange(1, 9))


def put_in_cache(cache, url, files):
    for name, content in files.items():
        path = cache / hashlib.sha256(url.encode()).hexdigest()[:24] / name.lstrip("/")
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content)


def test_a_compressed_body_is_unpacked(server, remote):
    server.encoding, server.mishaps["/model.onnx"] = "gzip", ["cut"]
    assert resolve(f"{server.url}/model.onnx").read_bytes() == CONTENT
    assert_adds(remote)


def test_a_body_that_cannot_be_unpacked_is_not_kept(server, cache):
    server.encoding = "compress"
    with pytest.raises(anygpu.ModelError, match="compresses it with compress"):
        resolve(f"{server.url}/model.onnx")
    assert files_in(cache) == []


@pytest.mark.parametrize("encoding", [None, "gzip"])
@pytest.mark.parametrize("path", ["/add.onnx", "/data/weights.bin"])
def test_a_cut_that_only_the_parser_can_see_is_not_kept(server, remote, cache, path, encoding):
    server.encoding, server.mishaps[path] = encoding, ["cut unannounced"]
    with pytest.raises(anygpu.ModelError):
        anygpu.load(remote, device="numpy")
    assert files_in(cache) == []
    assert_adds(remote)


def test_a_sound_cache_needs_no_server(server, remote, cache):
    put_in_cache(cache, remote, server.files)
    assert_adds(remote)
    assert server.requests == []


@pytest.mark.parametrize("damage", [gzip.compress, lambda content: content[:-9]], ids=["compressed", "cut"])
@pytest.mark.parametrize("path", ["/add.onnx", "/data/weights.bin"])
def test_a_damaged_cache_is_mended(server, remote, cache, path, damage):
    put_in_cache(cache, remote, server.files | {path: damage(server.files[path])})
    assert_adds(remote)
    server.requests.clear()
    assert_adds(remote)
    assert server.requests == []


def test_a_failed_download_costs_no_cached_file(server, remote, cache):
    put_in_cache(cache, remote, {"add.onnx": server.files["/add.onnx"]})
    server.mishaps["/data/weights.bin"] = [404]
    with pytest.raises(anygpu.ModelError, match="404"):
        anygpu.load(remote, device="numpy")
    assert_adds(remote)
    assert "/add.onnx" not in server.requests


def test_a_mistyped_output_costs_no_cached_file(server, remote, cache):
    put_in_cache(cache, remote, server.files)
    with pytest.raises(anygpu.InputError, match="absent"):
        anygpu.load(remote, device="numpy", outputs=["absent"])
    assert_adds(remote)
    assert server.requests == []


def test_this_machine_is_reached_without_a_proxy(server, monkeypatch):
    for name in ("no_proxy", "NO_PROXY"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("http_proxy", server.url)
    assert resolve(f"{server.url}/model.onnx").read_bytes() == CONTENT
    assert server.requests == ["/model.onnx"]


@pytest.mark.parametrize("prefix", ["", "models/", "datasets/", "spaces/"])
@pytest.mark.parametrize("revision", ["", "@v1.0", "@a%2Fb", "@refs/pr/3", "@refs%2Fpr%2F3", "@refs/convert/onnx"])
def test_a_hub_address_means_what_it_does_to_the_client(monkeypatch, prefix, revision):
    calls = []

    def download(repo, file, repo_type, revision, library_name):
        calls.append((repo_type or "model", repo, revision, file))
        return file

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    address = f"hf://{prefix}owner/repo{revision}/onnx/a@b.onnx"
    resolve(address)
    fetch_sibling(address, "data/w.bin")
    uri = huggingface_hub.parse_hf_uri(address)
    assert calls == [(uri.type, uri.id, uri.revision, file) for file in (uri.path_in_repo, "onnx/data/w.bin")]


@pytest.fixture
def command_with_local_hub(server, tmp_path):
    """Hugging Face's client reads its settings once, on import, so it needs a process of its own."""
    variables = {name: value for name, value in os.environ.items() if not name.startswith(("HF_", "HUGGING"))}
    variables.update(HF_ENDPOINT=server.url, HF_HOME=str(tmp_path / "hub"), no_proxy="127.0.0.1")
    variables.update(HF_HUB_DISABLE_SYMLINKS=str(os.name == "nt"))

    def command(*arguments, **more_variables):
        words = [sys.executable, "-m", "anygpu", *arguments]
        return subprocess.run(words, env={**variables, **more_variables}, capture_output=True, text=True)

    return command


@pytest.mark.slow
@pytest.mark.parametrize(
    ("repository", "folder"),
    [
        ("owner/repo@v2", "/owner/repo/resolve/v2/onnx"),
        ("models/owner/repo", "/owner/repo/resolve/main/onnx"),
        ("datasets/owner/repo@refs/pr/3", "/datasets/owner/repo/resolve/refs%2Fpr%2F3/onnx"),
    ],
)
def test_a_hub_model_with_external_data_runs_and_is_then_there_offline(
    server, command_with_local_hub, tmp_path, repository, folder
):
    server.files[f"{folder}/add.onnx"], server.files[f"{folder}/data/weights.bin"] = model_with_external_data(tmp_path)
    np.save(tmp_path / "x.npy", np.ones(8, np.float32))
    source = f"hf://{repository}/onnx/add.onnx"

    inspected = command_with_local_hub("inspect", source)
    assert inspected.returncode == 0, inspected.stderr
    for offline in ("0", "1"):
        server.requests.clear()
        saved = tmp_path / f"{offline}.npy"
        arguments = ["run", source, tmp_path / "x.npy", "--device", "numpy", "-o", saved]
        done = command_with_local_hub(*arguments, HF_HUB_OFFLINE=offline)
        assert done.returncode == 0, done.stderr
        np.testing.assert_array_equal(np.load(saved), np.arange(1, 9))
    assert server.requests == []


@pytest.mark.parametrize(("offline", "message"), [("0", "has no such file"), ("1", "is not cached")])
def test_a_missing_hub_file_is_explained(command_with_local_hub, offline, message):
    done = command_with_local_hub("inspect", "hf://owner/repo/absent.onnx", HF_HUB_OFFLINE=offline)
    assert done.returncode == 1
    assert done.stderr.startswith('error: cannot download "hf://owner/repo/absent.onnx"')
    assert message in done.stderr
