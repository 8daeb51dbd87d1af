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
from google.protobuf import (
    descriptor_pb2,
    descriptor_pool,
    message_factory,
    text_format,
    wrappers_pb2,
)
from PIL import ExifTags, Image
from tensorflow_serving.config.model_server_config_pb2 import ModelServerConfig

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
        assert client.predict([]) == []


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
    assert reply.keys() == {"labels", "scores", "all_scores", "present"}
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
def test_the_readmes_curl_command(server, model, photos):
    blocks = re.findall("```sh\n(.*?)```", (CONFIGS / "README.md").read_text(), re.DOTALL)
    (command,) = [block for block in blocks if "curl" in block]
    command = command.replace("http://localhost:8501", server.rest).replace("new.jpg", photos[0])
    reply = json.loads(subprocess.check_output(command, shell=True))
    assert sorted(reply["predictions"][0]["labels"]) == LABELS


def test_the_configs_parse_and_agree_with_the_compose_file():
    config = text_format.Parse((CONFIGS / "models.config").read_text(), ModelServerConfig())
    (entry,) = config.model_config_list.config
    assert (entry.base_path, entry.model_platform) == (f"/models/{entry.name}", "tensorflow")
    compose = (CONFIGS / "compose.yaml").read_text()
    assert ".:/models:ro" in compose
    assert sorted(re.findall(r"_file=/models/(\S+)", compose)) == [
        "batching.config",
        "models.config",
    ]


def test_the_batching_config_parses_and_admits_the_clients_batches():
    # tensorflow-serving-api leaves this message out, so its first four fields are declared here.
    names = ["max_batch_size", "batch_timeout_micros", "max_enqueued_batches", "num_batch_threads"]
    kind = wrappers_pb2.Int64Value.DESCRIPTOR
    fields = [
        {"name": name, "number": number, "type": "TYPE_MESSAGE", "type_name": kind.full_name}
        for number, name in enumerate(names, 1)
    ]
    file = descriptor_pb2.FileDescriptorProto(
        name="batching.proto",
        dependency=[kind.file.name],
        message_type=[{"name": "Batching", "field": fields}],
    )
    declared = descriptor_pool.Default().AddSerializedFile(file.SerializeToString())
    message = message_factory.GetMessageClass(declared.message_types_by_name["Batching"])()
    config = text_format.Parse((CONFIGS / "batching.config").read_text(), message)
    assert config.max_batch_size.value >= Client.__init__.__kwdefaults__["batch_size"]


@pytest.mark.skipif(
    not shutil.which("tensorflow_model_server"), reason="tensorflow_model_server is not on PATH"
)
def test_the_real_server(server, model, photos, tmp_path):
    config = (CONFIGS / "models.config").read_text().replace("/models", str(server.repository))
    (tmp_path / "models.config").write_text(config)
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
            Client(url, "photos")
            for url in (f"http://127.0.0.1:{rest}", f"grpc://127.0.0.1:{grpc}")
        ]
        for _ in range(120):
            time.sleep(0.5)
            with suppress(ServingError):
                clients[0].card()
                break
        for client in clients:
            assert_predicts(client, model, photos)
    finally:
        real.kill()
        real.wait()
