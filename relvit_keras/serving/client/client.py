"""Asking a running TF Serving. This loads no backend."""

import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import compress
from typing import TYPE_CHECKING, Any, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

from relvit_keras.data.images.decoding import open_image
from relvit_keras.data.images.queries import Images, Queries, make_queries
from relvit_keras.errors import InputError, require_positive, some_of
from relvit_keras.serving.client.rest import RestConnection
from relvit_keras.serving.client.uploads import image_batches, question_tensors, raw_questions
from relvit_keras.serving.protocol import (
    ASK,
    CARD,
    EMBED,
    FORMAT_VERSION,
    PREDICT,
    ServingError,
    Tensors,
)

if TYPE_CHECKING:
    from relvit_keras.serving.client.grpc import GrpcConnection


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
        self._connection: RestConnection | GrpcConnection
        if address and scheme in ("http", "https") and "/v1/models" not in address:
            self._connection = RestConnection(url, name, version, timeout)
        elif address and scheme in ("grpc", "grpcs"):
            from relvit_keras.serving.client import grpc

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
        if card["format_version"] != FORMAT_VERSION:
            raise InputError(
                f"{self._name}: its format version is {card['format_version']}, and this release "
                f"reads {FORMAT_VERSION}. Upgrade relvit-keras"
            )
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
        card = self.card()  # Each time, since the server takes up new versions by itself.
        queries, tensors = self._rows(card, images, questions, inputs or {})
        if bool(card["question"]) != (queries.questions is not None):
            task = "needs a question" if card["question"] else "takes no questions"
            raise InputError(f"{self._name} {task}")
        if queries.questions is not None:
            tensors |= question_tensors(queries.questions, heads, card, self._parser)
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
        card = self.card()
        if not card["question"]:
            raise InputError(f"{self._name} takes no questions")
        has_ask = bool(card.get("ask"))
        if card["question"]["num_layers"] and not has_ask:
            raise InputError(
                f"{self._name} was exported with no parser. Call predict, or export its run again"
            )
        queries, tensors = self._rows(card, images, questions, inputs or {})
        if queries.questions is None:
            raise InputError(f"{self._name} needs a question")
        tensors |= raw_questions(queries.questions, card)
        # An earlier release's model that is not routed takes the same tensors by the other name.
        return self._results(ASK if has_ask else PREDICT, card, queries, tensors)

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
        replies = self._replies(signature, queries, tensors, card["image"])
        for reply in replies:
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
        start = 0
        reads_exif = image_card.get("reads_exif", False)
        for batch in image_batches(queries.images, self._batch_size, reads_exif):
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
