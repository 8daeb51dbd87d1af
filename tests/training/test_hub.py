"""A hub model: its download, its revision, and what happens when the hub fails."""

import hashlib
import json
import shutil
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import huggingface_hub
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import relvit_keras as rk
from relvit_keras.backbones.sources import version_of
from tests.backbones.checkpoints import save_text_encoder
from tests.helpers import assert_all_close, train, values

NAME, FIRST, SECOND = "hf://someone/siglip", "a" * 40, "b" * 40
FLAGS = "--backbone", NAME, "--image-size", 32, "--epochs", 0
PIXELS = np.full((32, 32, 3), 90, np.uint8)
SHARDS = [f"model-0000{number}-of-00002.safetensors" for number in (1, 2)]


class Hub(ThreadingHTTPServer):
    """Serves `folder` as the model `NAME`, at the commit `main`.

    Attributes:
        refusals: For the end of a path, the status and error code to reply with.
        is_stalled: Whether it takes requests and never replies.
    """

    def __init__(self, folder):
        super().__init__(("127.0.0.1", 0), Replies)
        self.folder, self.main = folder, FIRST
        self.asked, self.refusals = [], {}
        self.is_stalled, self.closing = False, threading.Event()


class Replies(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, path = self.server, self.path.partition("?")[0]
        hub.asked.append(path)
        if hub.is_stalled:
            hub.closing.wait(20)
            return
        status, code, body = self.outcome(path)
        self.send_response(status)
        self.send_header("X-Repo-Commit", hub.main)
        self.send_header("X-Error-Code", code)
        self.send_header("ETag", hashlib.sha256(body).hexdigest())
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body if self.command == "GET" else b"")

    do_HEAD = do_GET

    def outcome(self, path):
        hub = self.server
        for end, refusal in hub.refusals.items():
            if path.endswith(end):
                return *refusal, b""
        if "/someone/siglip/" not in path:
            return 401, "RepoNotFound", b""
        *_, revision, name = path.split("/")
        if revision not in ("main", hub.main):
            return 404, "RevisionNotFound", b""
        file = hub.folder / name
        return (200, "", file.read_bytes()) if file.exists() else (404, "EntryNotFound", b"")

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(siglip, tmp_path, monkeypatch):
    """A hub with a small SigLIP, and an empty cache."""
    with Hub(shutil.copytree(siglip, tmp_path / "published")) as server:
        address = f"http://127.0.0.1:{server.server_port}"
        constants = {
            "ENDPOINT": address,
            "HUGGINGFACE_CO_URL_TEMPLATE": address + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_CACHE": str(tmp_path / "cache"),
            "HF_HUB_ETAG_TIMEOUT": 10,
            "HF_HUB_OFFLINE": False,
            "HF_HUB_DISABLE_TELEMETRY": True,
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
        }
        for name, value in constants.items():
            monkeypatch.setattr(huggingface_hub.constants, name, value)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        huggingface_hub.close_session()  # It has read the proxy's settings.
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.closing.set()
        server.shutdown()
        huggingface_hub.close_session()


def weights(name):
    return values(rk.backbones.from_preset(name, 32).weights)


def shard(folder):
    whole = load_file(folder / "model.safetensors")
    (folder / "model.safetensors").unlink()
    places = {key: SHARDS[index % 2] for index, key in enumerate(whole)}
    for name in SHARDS:
        save_file({key: whole[key] for key in whole if places[key] == name}, folder / name)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))


def test_the_size_is_said_before_the_download_and_only_then(hub, monkeypatch, caplog):
    padding = {"unused": np.zeros(3_000_000, np.float32)}
    save_file(load_file(file := hub.folder / "model.safetensors") | padding, file)
    download, said = huggingface_hub.hf_hub_download, {}

    def noting(model, name, **options):
        said[name] = caplog.text
        return download(model, name, **options)

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", noting)
    with caplog.at_level("INFO", "relvit_keras"):
        weights(NAME), weights(NAME)
    assert "Downloading 12 MB of someone/siglip" in said["model.safetensors"]
    assert caplog.text.count("Downloading") == 1


def test_a_cached_model_trains_with_the_hub_stalled_and_keeps_to_its_revision(
    hub, scenes, tmp_path
):
    (hub.folder / "preprocessor_config.json").unlink()  # Nor is the hub asked for that again.
    weights(NAME)
    hub.is_stalled, hub.asked = True, []
    run = train(scenes, tmp_path / "run", *FLAGS)
    before = rk.load_run(run).predict(PIXELS, labels=["a box", "a cone"])
    assert not hub.asked
    assert json.loads((run / "run.json").read_text())["versions"]["backbone"] == FIRST

    hub.is_stalled, hub.main = False, SECOND
    (hub.folder / "model.safetensors").write_bytes(b"other weights")
    for file in hub.folder.iterdir():
        huggingface_hub.hf_hub_download("someone/siglip", file.name)
    assert version_of(NAME) == SECOND
    assert rk.load_run(run).predict(PIXELS, labels=["a box", "a cone"]) == before


def test_a_cached_text_encoder_needs_no_hub(hub, tmp_path):
    hub.folder = tmp_path / "bert"
    save_text_encoder(hub.folder)
    first = rk.backbones.text_encoder(NAME)
    hub.is_stalled, hub.asked = True, []
    assert rk.backbones.text_encoder(NAME).pieces.vocabulary == first.pieces.vocabulary
    assert not hub.asked


def test_a_stalled_hub_is_given_up_on(hub, monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_ETAG_TIMEOUT", 0.2)
    hub.is_stalled = True
    with pytest.raises(rk.InputError, match=r"could not download config\.json\. ReadTimeout"):
        weights(NAME)


@pytest.mark.parametrize(
    ("name", "refusals", "cause"),
    [
        (NAME, {"": (401, "GatedRepo")}, r"is gated: ask for access at http.*/someone/siglip,"),
        (NAME, {".safetensors": (403, "GatedRepo")}, r"model\.safetensors\. The model is gated"),
        (NAME, {"": (503, "")}, "503 Service Unavailable"),
        (NAME, {".safetensors": (404, "EntryNotFound")}, r"it has no model\.safetensors"),
        (f"{NAME}@v9", {}, "has no revision 'v9'"),
        ("hf://someone/else", {}, "no such model. Check the name; if the model is private"),
        ("hf://a/b/c", {}, "Repo id must be in the form"),
    ],
)
def test_a_failed_download_gives_its_cause(hub, name, refusals, cause):
    hub.refusals = refusals
    with pytest.raises(rk.InputError, match=cause):
        weights(name)
    assert version_of(name) is None


@pytest.mark.parametrize("lost", [SHARDS[1], "preprocessor_config.json", "spiece.model"])
def test_half_a_download_is_no_cached_model_and_is_completed(hub, siglip, lost):
    shard(hub.folder)
    for file in hub.folder.iterdir():
        if file.name != lost:
            huggingface_hub.hf_hub_download("someone/siglip", file.name)
    assert version_of(NAME) == (None if lost in SHARDS else FIRST)
    hub.refusals = {lost: (503, "")}
    with pytest.raises(rk.InputError, match=f"could not download {lost}.*503"):
        weights(NAME)

    hub.refusals, hub.asked = {}, []
    assert_all_close(weights(NAME), weights(siglip))
    assert {path.rpartition("/")[2] for path in hub.asked} == {lost}
    assert version_of(NAME) == FIRST


def test_a_replaced_folder_reads_no_new_labels(siglip, scenes, tmp_path):
    folder = shutil.copytree(siglip, tmp_path / "siglip")
    run = rk.load_run(train(scenes, tmp_path / "run", *FLAGS, "--backbone", folder))
    with (folder / "model.safetensors").open("r+b") as file:
        file.seek(-4, 2)
        file.write(b"1234")
    assert run.predict(PIXELS, labels=run.labels[:2])
    with pytest.raises(ValueError, match="has been replaced since the run began"):
        run.predict(PIXELS, labels=["a box", "a cone"])


def test_a_folder_with_a_relative_path_is_found_from_anywhere(
    siglip, scenes, tmp_path, monkeypatch
):
    def new_labels(run):
        return rk.load_run(run).predict(PIXELS, labels=["a box", "a cone"])

    shutil.copytree(siglip, tmp_path / "project/siglip")
    monkeypatch.chdir(tmp_path / "project")
    expected = new_labels(train(scenes, "run", *FLAGS, "--backbone", "siglip"))
    monkeypatch.chdir(tmp_path)
    assert new_labels("project/run") == expected
    child = train(scenes, "child", "--init-from", "project/run", "--epochs", 0)
    assert new_labels(child) == expected
    monkeypatch.chdir((tmp_path / "project").rename(tmp_path / "moved"))
    assert new_labels("run") == expected
