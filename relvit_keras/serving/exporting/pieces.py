"""`language.pieces.WordPieces.encode`, in TensorFlow's own ops."""

from typing import Any

import tensorflow as tf

from relvit_keras.language import pieces as rules
from relvit_keras.language.pieces import NOTHING, WordPieces
from relvit_keras.serving.exporting.words import lookup_table, word_characters


class PieceEncoder(tf.Module):
    """From words padded with `""`, (B, L), to `"pieces"`, as long as the batch's longest row."""

    def __init__(self, pieces: WordPieces) -> None:
        super().__init__()
        self._ids = lookup_table(pieces.ids, tf.int32, NOTHING)
        # No core op strips accents, so the tokenizer's way with each character is listed.
        self._respellings = lookup_table(_respellings(pieces), tf.string, "?")
        self._longest = max(map(len, pieces.vocabulary))
        self._length = pieces.length
        marks = rules.START, rules.END, rules.UNKNOWN_PIECE
        self._start, self._end, self._unknown = (pieces.ids[name] for name in marks)

    def __call__(self, words: tf.Tensor) -> tf.Tensor:
        rows, max_words = tf.shape(words)[0], words.shape[1]
        parts = self._parts(tf.reshape(words, [-1]))
        ids = self._cut(parts.values)
        found = tf.where(ids != NOTHING)
        places = tf.cast(tf.gather(parts.value_rowids(), found[:, 0]), tf.int32)
        inner = tf.RaggedTensor.from_value_rowids(
            tf.stack([tf.gather_nd(ids, found), places % max_words], axis=-1),
            places // max_words,
            rows,
            validate=False,
        )[:, : self._length(max_words) - 2]
        start, end = (tf.tile([[[id_, NOTHING]]], [rows, 1, 1]) for id_ in (self._start, self._end))
        return tf.concat([start, inner, end], axis=1).to_tensor(NOTHING)

    def _parts(self, words: tf.Tensor) -> tf.RaggedTensor:
        """Each word as the tokenizer spells it, split at `_` and between Chinese characters."""
        characters = tf.strings.unicode_split(tf.strings.lower(words, "utf-8"), "UTF-8")
        respelt = self._respellings.lookup(characters.values)
        spelt = characters.with_values(tf.where(respelt == "?", characters.values, respelt))
        return tf.strings.split(tf.strings.reduce_join(spelt, axis=-1))

    def _cut(self, parts: tf.Tensor) -> tf.Tensor:
        """Each part's pieces, padded. Each is the longest that starts where the last one ended."""
        lengths = tf.strings.length(parts, "UTF8_CHAR")
        sizes = tf.range(1, self._longest + 1)
        beside_sizes = tf.tile(parts[:, None], [1, self._longest])

        def take_one(done: Any, failed: Any, ids: Any) -> tuple[Any, Any, Any]:
            starts, spans = done[:, None] + 0 * sizes, 0 * done[:, None] + sizes
            texts = tf.strings.substr(beside_sizes, starts, spans, "UTF8_CHAR")
            known = self._ids.lookup(tf.where(starts > 0, rules.CONTINUES + texts, texts))
            fits = (known != NOTHING) & (starts + spans <= lengths[:, None])
            size = tf.reduce_max(tf.where(fits, spans, 0), axis=1)
            piece = tf.gather(known, tf.maximum(size - 1, 0), batch_dims=1)
            failed |= (size == 0) & (done < lengths)
            ids = tf.concat([ids, tf.where(size > 0, piece, NOTHING)[:, None]], axis=1)
            return tf.where(failed, lengths, done + size), failed, ids

        too_long = lengths > rules.MOST_CHARACTERS
        _, failed, ids = tf.while_loop(
            lambda done, failed, ids: tf.reduce_any(done < lengths),
            take_one,
            (tf.where(too_long, lengths, 0), too_long, tf.zeros([tf.size(parts), 0], tf.int32)),
            shape_invariants=tuple(map(tf.TensorShape, ([None], [None], [None, None]))),
        )
        whole = tf.where(failed, self._unknown, NOTHING)[:, None]
        return tf.concat([whole, tf.where(failed[:, None], NOTHING, ids)], axis=1)


def _respellings(pieces: WordPieces) -> dict[str, str]:
    normalizer, splitter = pieces.tokenizer.normalizer, pieces.tokenizer.pre_tokenizer

    def respelt(character: str) -> str:
        between_letters = normalizer.normalize_str(f"a{character}a")
        return " ".join(part for part, _ in splitter.pre_tokenize_str(between_letters))[1:-1]

    characters = "".join(word_characters())
    return {character: new for character in characters if (new := respelt(character)) != character}
