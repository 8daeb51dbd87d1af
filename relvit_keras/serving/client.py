"""Asking a running TF Serving. This loads no backend."""

import io
import json
import os
import re
from base64 import b64encode
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import compress
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self
from urllib.parse import quote

import numpy as np
import requests
from numpy.typing import ArrayLike, NDArray
from PIL import ExifTags, Image

from relvit_keras.data.image_set import BitDepths
from relvit_keras.data.images import ImageLike, brightest_level, open_image, opened
from relvit_keras.data.queries import Images, Queries, make_queries
from relvit_keras.errors import InputError, require_positive, some_of
from relvit_keras.language.encoder import QuestionEncoder, padded_words
from relvit_keras.language.words import normalize
from relvit_keras.serving.protocol import (
    ASK,
    CARD,
    EMBED,
    PREDICT,
    ServingError,
    Tensors,
    require_format_version,
    warn_of_other_trees,
)

if TYPE_CHECKING:
    from relvit_keras.serving.grpc import GrpcConnection

_REQUEST_BYTES = 2**25  # A photo that had to be turned can take 20 MB as a PNG.
_ORIENTATION_ENTRY = re.compile(rb"\x01\x12\x00[\x03\x04]|\x12\x01[\x03\x04]\x00")
# The server leaves out the name of a signature's only output.
_ONLY_OUTPUT = {CARD: "card", EMBED: "embedding"}


class Client:
    """Sends images and questions to an exported model, and replies as `Run.predict` does.

    It turns photos upright and converts other formats. For a routed model, `predict` parses the
    questions here and `ask` leaves that to the server. What the server refuses, or doesn't answer
    in time, raises `ServingError`.

    Args:
        url: `http://HOST:8501` for REST, or `grpc://HOST:8500`. With TLS, `https` or `grpcs`.
        name: The model's name on the server.
        version: By default the newest, which is all that a server keeps unless told otherwise.
        timeout: Seconds to wait for each request.
        batch_size: Rows in each request, at most.
        parser: A spaCy model's name or folder, in place of the one that the model trained with.
    """

    def __init__(
        self,
        url: str,
        name: str,
        *,
        version: int | None = None,
        timeout: float = 30.0,
        batch_size: int = 32,
        parser: str | None = None,
    ) -> None:
        require_positive(timeout=timeout, batch_size=batch_size)
        scheme, _, address = url.partition("://")
        self._connection: _RestConnection | GrpcConnection
        if address and scheme in ("http", "https") and "/v1/models" not in address:
            self._connection = _RestConnection(url, name, version, timeout)
        elif address and scheme in ("grpc", "grpcs"):
            from relvit_keras.serving import grpc

            self._connection = grpc.GrpcConnection(
                address.rstrip("/"), scheme == "grpcs", name, version, timeout
            )
        else:
            raise InputError(f"{url}: give the server as http://HOST:PORT or grpc://HOST:PORT")
        self._name, self._batch_size, self._parser = name, batch_size, parser

    def card(self) -> dict[str, Any]:
        """What the served version says of itself: its inputs, classes, scores and source."""
        reply = self._connection.call(CARD, {"ignored": np.array([""], object)})
        card: dict[str, Any] = json.loads(reply["card"][0])
        require_format_version(card, self._name)
        return card

    def predict(
        self,
        images: Images | None = None,
        questions: Iterable[str] | str | None = None,
        *,
        heads: Sequence[Sequence[int] | None] | None = None,
        inputs: Mapping[str, ArrayLike] | None = None,
    ) -> list[dict[str, Any]]:
        """As `Run.predict`, with as many labels as the export chose, and always `"present"`.

        Args:
            images: As for `Run.predict`, like `questions`. None for a model that takes features.
            heads: For a routed model, each row's tree, in place of the parser's.
            inputs: The export's other inputs, such as `"features"`, with a row for each result.
        """
        card = _upgraded(self.card())  # Each time, as the server takes up new versions by itself.
        queries, tensors = self._rows(card, images, questions, inputs or {})
        if bool(card["question"]) != (queries.questions is not None):
            task = "needs a question" if card["question"] else "takes no questions"
            raise InputError(f"{self._name} {task}")
        if queries.questions is not None:
            tensors |= _question_tensors(queries.questions, heads, card, self._parser)
        return self._results(PREDICT, card, queries, tensors)

    def ask(
        self,
        images: Images | None,
        questions: Iterable[str] | str,
        *,
        inputs: Mapping[str, ArrayLike] | None = None,
    ) -> list[dict[str, Any]]:
        """As `predict`, but the server does any parsing, so this needs no spaCy.

        The server's parser imitates the run's. `card()["ask"]["agreement"]` says how closely.
        """
        card = _upgraded(self.card())
        if not card["question"]:
            raise InputError(f"{self._name} takes no questions")
        if not card["ask_signature"]:
            raise InputError(
                f"{self._name} was exported with no parser. Call predict, or export its run again"
            )
        queries, tensors = self._rows(card, images, questions, inputs or {})
        if queries.questions is None:
            raise InputError(f"{self._name} needs a question")
        tensors |= _raw_questions(queries.questions, card)
        return self._results(card["ask_signature"], card, queries, tensors)

    def embed(self, images: Images) -> NDArray[np.float32]:
        """Each image's pooled features, (images, C)."""
        replies = self._replies(EMBED, make_queries(images), {}, {"reads_exif": False})
        rows = [reply["embedding"] for reply in replies]
        return np.concatenate(rows or [np.empty((0, 0))], dtype=np.float32)

    def close(self) -> None:
        self._connection.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _rows(
        self,
        card: Mapping[str, Any],
        images: Images | None,
        questions: Iterable[str] | str | None,
        inputs: Mapping[str, ArrayLike],
    ) -> tuple[Queries, Tensors]:
        wanted = sorted(card["inputs"].keys() - {"image_bytes", "question", "words", "layout"})
        if sorted(inputs) != wanted or (images is None) == bool(card["image"]):
            takes = f"{'images' if card['image'] else 'no images'} and the inputs {wanted}"
            raise InputError(f"{self._name} takes {takes}")
        tensors = {name: np.asarray(inputs[name], card["inputs"][name]["dtype"]) for name in wanted}
        # Features stand where the images would, and are named by their places too.
        queries = make_queries(list(tensors["features"]) if images is None else images, questions)
        for name, array in tensors.items():
            if len(array) not in (1, len(queries.images)):
                raise InputError(f"{len(queries.images)} rows, but {name!r} has {len(array)}")
            tensors[name] = np.broadcast_to(array, (len(queries.images), *array.shape[1:]))
        return queries, tensors

    def _results(
        self, signature: str, card: Mapping[str, Any], queries: Queries, tensors: Tensors
    ) -> list[dict[str, Any]]:
        results = queries.blank_results()
        waiting = iter(results)
        for reply in self._replies(signature, queries, tensors, card["image"]):
            for row, (labels, scores) in enumerate(
                zip(reply["labels"], reply["scores"], strict=True)
            ):
                result = next(waiting)
                result["predictions"] = [
                    {"label": label, "score": score}
                    for label, score in zip(labels.tolist(), scores.tolist(), strict=True)
                ]
                if "present" in reply:
                    result["present"] = list(compress(card["classes"], reply["present"][row]))
                    result["unfamiliar"] = "unfamiliar" in reply and bool(reply["unfamiliar"][row])
        return results

    def _replies(
        self,
        signature: str,
        queries: Queries,
        tensors: Tensors,
        image_card: Mapping[str, Any] | None,
    ) -> Iterator[Tensors]:
        if not image_card:
            for start in range(0, len(queries.images), self._batch_size):
                rows = slice(start, start + self._batch_size)
                yield self._connection.call(signature, {k: v[rows] for k, v in tensors.items()})
            return
        BitDepths().require_full_range(queries.names, queries.images)
        start = 0
        for batch in image_batches(queries.images, self._batch_size, image_card["reads_exif"]):
            rows = slice(start, start + len(batch))
            request = {name: array[rows] for name, array in tensors.items()}
            request["image_bytes"] = np.array(batch, object)
            try:
                yield self._connection.call(signature, request)
            except ServingError as error:
                for image in queries.images[rows]:
                    open_image(image)  # The server can't say which file is damaged.
                sent = some_of(list(map(str, queries.names[rows])))
                raise ServingError(f"{error}\nThe request held {sent}") from error
            start += len(batch)


class _RestConnection:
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


def _upgraded(card: Mapping[str, Any]) -> dict[str, Any]:
    """The card of any release, with `reads_exif`, and the signature that takes raw questions."""
    is_routed = card["question"] and card["question"]["num_layers"]
    # Before there was `ask`, a model that is not routed took the same tensors by the other name.
    signature = ASK if card.get("ask") else None if is_routed else PREDICT
    image = card["image"] and {"reads_exif": False} | card["image"]
    return {**card, "image": image, "ask_signature": signature}


def _raw_questions(questions: Sequence[str], card: Mapping[str, Any]) -> Tensors:
    # An earlier release's graph would cut a long question.
    QuestionEncoder((), card["question"]["max_words"]).require_whole(questions)
    return {"question": np.array(list(map(normalize, questions)), object)}


def _question_tensors(
    questions: Sequence[str],
    heads: Sequence[Sequence[int] | None] | None,
    card: Mapping[str, Any],
    parser: str | None,
) -> Tensors:
    options = card["question"] | ({"parser": parser} if parser else {})
    encoder = QuestionEncoder((), **options)
    if not encoder.num_layers:
        return _raw_questions(questions, card)
    words = padded_words(questions, encoder.max_words)
    warn_of_other_trees(card["source"], encoder.parser, heads)
    return {"words": words.astype(object), "layout": encoder._layouts(questions, heads)}


def image_batches(
    images: Sequence[ImageLike], batch_size: int, reads_exif: bool = False
) -> Iterator[list[bytes]]:
    batch: list[bytes] = []
    for image in images:
        batch.append(_encode(image, reads_exif))
        if len(batch) == batch_size or sum(map(len, batch)) > _REQUEST_BYTES:
            yield batch
            batch = []
    if batch:
        yield batch


def _encode(image: ImageLike, reads_exif: bool) -> bytes:
    """The file as it is, if the graph would see what training saw; else that, with no loss."""
    # The graph would refuse a dark 16-bit frame, which it can't compare with the others.
    if isinstance(image, str | os.PathLike) and brightest_level(image) is None:
        # `open_image` names any fault.
        with suppress(Exception), open(image, "rb") as stream, opened(stream) as picture:
            is_plain = picture.mode in ("RGB", "RGBA", "L") and "transparency" not in picture.info
            is_read = picture.format in ("JPEG", "MPO", "PNG") and is_plain
            if is_read and _ends_upright(picture, reads_exif):
                return Path(image).read_bytes()
    file = io.BytesIO()
    open_image(image).save(file, "PNG", compress_level=1, icc_profile=None, exif=b"")
    return file.getvalue()


def _ends_upright(picture: Image.Image, graph_turns_it: bool) -> bool:
    if picture.format == "PNG":  # Only some of the exports that turn a JPEG turn these.
        picture.load()  # Its tags may follow its pixels.
        if "Raw profile type exif" in picture.info:
            return False
        graph_turns_it = False
    has_entry = bool(_ORIENTATION_ENTRY.search(picture.info.get("exif", b"")))
    if (orientation := picture.getexif().get(ExifTags.Base.Orientation)) is not None:
        return orientation == 1 or (graph_turns_it and has_entry)
    # Pillow gives up at a damaged entry, and the graph may still find the tag behind it.
    return not has_entry
