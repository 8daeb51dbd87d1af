"""TF Serving's REST API. This needs no TensorFlow."""

import json
from base64 import b64encode
from urllib.parse import quote

import numpy as np
import requests

from relvit_keras.serving.protocol import CARD, EMBED, ServingError, Tensors

# The server leaves out the name of a signature's only output.
_ONLY_OUTPUT = {CARD: "card", EMBED: "embedding"}


class RestConnection:
    def __init__(self, url: str, name: str, version: int | None, timeout: float) -> None:
        pinned = "" if version is None else f"/versions/{version}"
        self._url = f"{url.rstrip('/')}/v1/models/{quote(name, safe='')}{pinned}:predict"
        self._timeout = timeout
        self._session = requests.Session()

    def call(self, signature: str, tensors: Tensors) -> Tensors:
        inputs = {name: array.tolist() for name, array in tensors.items()}
        body = json.dumps(
            {"signature_name": signature, "inputs": inputs},
            default=lambda encoded: {"b64": b64encode(encoded).decode()},
        )
        headers = {"Content-Type": "application/json"}
        try:
            response = self._session.post(self._url, body, headers=headers, timeout=self._timeout)
        except requests.Timeout as error:
            raise ServingError(f"{self._url}: no reply in {self._timeout:g} s") from error
        except requests.RequestException as error:
            raise ServingError(f"{self._url}: no connection ({error})") from error

        try:
            reply = response.json()
            outputs = reply["outputs"] if response.ok else None
            refusal = None if response.ok else reply["error"]
        except (ValueError, KeyError, TypeError):  # A proxy's page, or some other server's.
            refusal = f"{response.status_code} {response.reason}: {response.text[:200]}"
        if refusal is not None or outputs is None:
            raise ServingError(f"{self._url}: {refusal}")
        named = {_ONLY_OUTPUT[signature]: outputs} if signature in _ONLY_OUTPUT else outputs
        return {name: np.array(values) for name, values in named.items()}

    def close(self) -> None:
        self._session.close()
