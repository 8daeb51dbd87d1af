import json
import re
import shutil
import socket
import subprocess
import time
from base64 import b64encode
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest
import requests
from PIL import ExifTags, Image

import relvit_keras as rk
from relvit_keras.serving import Client, ServingError, export
from tests.helpers import ROOT, python, small_backbone
from tests.serving.test_own_models import LABELS, pixels_of, scores_of

both_apis = pytest.mark.parametrize("api", ["rest", "grpc"])
CONFIGS = ROOT / "savedmodels"


@pytest.fixture(scope="module")
def model(server):
    """Served as `photos`: version 1 with one label in a reply, and version 2 with all."""
    model = rk.models.InteractionClassifier(small_backbone(), LABELS)
    model.build((None, 8, 8, 3))
    for top in (1, 5):
        export(model, server.repository / "photos", top=top)
    return model


def assert_predicts(client, model, images):
    expected = 1 / (1 + np.exp(-model(pixels_of(images)).numpy()))
    np.testing.assert_allclose(scores_of(client.predict(images)), expected, atol=1e-4)


@both_apis
def test_turns_and_converts_what_the_graph_would_not(api, server, model, photos, tmp_path):
    picture, exif = Image.open(photos[0]), Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    for name in ("turned.jpg", "turned.png"):
        picture.save(tmp_path / name, exif=exif)
    picture.convert("CMYK").save(tmp_path / "print.jpg")
    for suffix in ("webp", "gif", "tiff"):
        picture.save(tmp_path / f"other.{suffix}")
    with Client(getattr(server, api), "photos", batch_size=4) as client:
        assert_predicts(client, model, [*tmp_path.iterdir(), picture, np.asarray(picture)])
        np.testing.assert_allclose(client.embed(photos), model.embed(pixels_of(photos)), atol=1e-4)


@both_apis
def test_sends_no_empty_request(api, server, model, photos):
    """The stand-in refuses one."""
    with Client(getattr(server, api), "photos", batch_size=len(photos)) as client:
        assert client.predict([]) == [] and client.embed([]).size == 0
        assert len(client.predict(photos)) == len(photos)


@both_apis
def test_asks_the_newest_version_or_a_named_one(api, server, model, photos):
    for version, top in ((None, 3), (1, 1)):
        with Client(getattr(server, api), "photos", version=version) as client:
            assert len(client.predict(photos[0])[0]["predictions"]) == client.card()["top"] == top


@both_apis
def test_passes_on_the_servers_error_and_works_on(api, server, model, photos, tmp_path):
    Image.new("L", (8100, 8000)).save(tmp_path / "huge.png", compress_level=1)
    (tmp_path / "notes.jpg").write_text("no image")
    (tmp_path / "cut.jpg").write_bytes(Path(photos[0]).read_bytes()[:1500])
    with Client(getattr(server, api), "photos") as client:
        with pytest.raises(ServingError, match=r"(?s)limit of 64,000,000 pixels.*held .*huge\.png"):
            client.predict(tmp_path / "huge.png")
        with pytest.raises(rk.InputError, match=r"cut\.jpg: .*truncated"):
            client.predict([*photos, tmp_path / "cut.jpg"])
        with pytest.raises(rk.InputError, match=r"notes\.jpg: not an image"):
            client.predict(tmp_path / "notes.jpg")
        with pytest.raises(rk.InputError, match="photos takes no questions"):
            client.predict(photos, "Why?")
        with pytest.raises(rk.InputError, match="photos takes no questions"):
            client.ask(photos, "Why?")
        assert_predicts(client, model, photos)
    with pytest.raises(ServingError, match="Servable not found for request: absent"):
        Client(getattr(server, api), "absent").card()
    with pytest.raises(ServingError, match=r"no reply in 0\.2 s"):
        Client(getattr(server, api), "stalled", timeout=0.2).card()


@pytest.mark.parametrize("scheme", ["http", "grpc"])
def test_says_when_nothing_listens(scheme):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        with pytest.raises(ServingError, match="onnect"):
            Client(f"{scheme}://127.0.0.1:{deaf.getsockname()[1]}", "photos").card()
    with pytest.raises(rk.InputError, match="give the server as"):
        Client(scheme, "photos")


def test_posted_bytes_that_are_no_image_leave_the_next_request_working(server, model, photos):
    def post(content):
        rows = [{"image_bytes": {"b64": b64encode(content).decode()}}]
        return requests.post(f"{server.rest}/v1/models/photos:predict", json={"instances": rows})

    assert "image_bytes is no JPEG or PNG" in post(b"no image").json()["error"]
    (reply,) = post(Path(photos[0]).read_bytes()).json()["predictions"]
    assert reply.keys() == {"labels", "scores", "all_scores", "present", "unfamiliar"}
    assert reply["labels"][0] == LABELS[np.argmax(reply["all_scores"])]


def test_rest_needs_no_backend(server, model, photos):
    code = """
import json, sys
sys.modules.update(keras=None, tensorflow=None)
import relvit_keras as rk
print(json.dumps(rk.serving.Client(sys.argv[1], "photos").predict(sys.argv[2])))
"""
    (result,) = json.loads(python("-c", code, server.rest, photos[0]))
    assert len(result["predictions"]) == 3


@pytest.mark.skipif(not shutil.which("curl"), reason="curl is not on PATH")
def test_the_manuals_curl_command(server, model, photos):
    blocks = re.findall(
        "```sh\n(.*?)```", (CONFIGS.parent / "docs/serving.md").read_text(), re.DOTALL
    )
    (command,) = [block[block.index("printf") :] for block in blocks if "curl" in block]
    command = command.replace("http://localhost:8501", server.rest).replace("new.jpg", photos[0])
    reply = json.loads(subprocess.check_output(command, shell=True))
    assert sorted(reply["predictions"][0]["labels"]) == LABELS


@pytest.mark.skipif(
    not shutil.which("tensorflow_model_server"), reason="tensorflow_model_server is not on PATH"
)
def test_the_real_server(server, model, photos, tmp_path):
    (config := tmp_path / "models.config").touch()
    export(model, tmp_path / "pets")
    config.write_text(config.read_text().replace('"/models', f'"{tmp_path}'))
    with socket.create_server(("", 0)) as one, socket.create_server(("", 0)) as other:
        rest, grpc = one.getsockname()[1], other.getsockname()[1]
    flags = {
        "rest_api_port": rest,
        "port": grpc,
        "model_config_file": tmp_path / "models.config",
        "enable_batching": "true",
        "batching_parameters_file": CONFIGS / "batching.config",
    }
    real = subprocess.Popen(["tensorflow_model_server", *(f"--{k}={v}" for k, v in flags.items())])
    try:
        clients = [
            Client(url, "pets", batch_size=64)
            for url in (f"http://127.0.0.1:{rest}", f"grpc://127.0.0.1:{grpc}")
        ]
        for _ in range(120):
            time.sleep(0.5)
            with suppress(ServingError):
                clients[0].card()
                break
        for client in clients:
            assert_predicts(client, model, photos * 5)  # More than one batch of 32.
    finally:
        real.kill()
        real.wait()
