"""`language.split_words` and the word ids, in TensorFlow's own ops."""

import sys
import unicodedata
from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any

import tensorflow as tf

from relvit_keras import limits
from relvit_keras.language.words import FIRST_WORD, PADDING, UNKNOWN, WORD


def word_table(vocabulary: Sequence[str]) -> tf.lookup.StaticHashTable:
    ids = {word: index for index, word in enumerate(vocabulary, FIRST_WORD)}
    # No core op composes accents, so each word is listed with its accents apart too.
    apart = {unicodedata.normalize("NFD", word): index for word, index in ids.items()}
    return lookup_table(apart | ids | {"": PADDING}, tf.int64, UNKNOWN)


def lookup_table(
    values: Mapping[str, Any], dtype: tf.DType, default: Any
) -> tf.lookup.StaticHashTable:
    pairs = tf.lookup.KeyValueTensorInitializer(
        list(values), list(values.values()), tf.string, dtype
    )
    return tf.lookup.StaticHashTable(pairs, default)


def word_ids(words: tf.Tensor, table: tf.lookup.StaticHashTable) -> tf.Tensor:
    return tf.cast(table.lookup(tf.strings.lower(words, "utf-8")), tf.int32)


def short_enough(questions: tf.Tensor) -> tf.Tensor:
    """`questions`, which fail the request if a run would refuse one for its length."""
    most = limits.QUESTION_CHARACTERS
    # Bytes that are no text may not count as characters, and no character has over four.
    is_short = (tf.strings.length(questions, "UTF8_CHAR") <= most) & (
        tf.strings.length(questions) <= 4 * most
    )
    message = f"a question is too long: shorten it to {most:,} characters"
    with tf.control_dependencies([tf.Assert(tf.reduce_all(is_short), [message])]):
        return tf.identity(questions)


def split_questions(questions: tf.Tensor, max_words: int) -> tf.Tensor:
    """Text, (B,), as words padded with `""`, (B, max_words)."""
    text = tf.strings.unicode_transcode(questions, "UTF-8", "UTF-8", errors="replace")
    spaced = tf.strings.regex_replace(text, _between_words(), " ")
    # A ragged tensor would take ten times the ops. One more column holds the unsplit rest.
    places, words, _ = tf.raw_ops.StringSplitV2(input=spaced, sep="", maxsplit=max_words)
    shape = tf.stack([tf.size(questions, tf.int64), max_words + 1])
    padded = tf.raw_ops.SparseToDense(
        sparse_indices=places, output_shape=shape, sparse_values=words, default_value=""
    )
    return tf.ensure_shape(padded[:, :max_words], (None, max_words))


@cache
def word_characters() -> list[str]:
    """Every character that a word may hold, in runs of consecutive code points."""
    return WORD.findall("".join(map(chr, range(sys.maxunicode + 1))))


@cache
def _between_words() -> str:
    """Spelled out as ranges: TensorFlow's own letter classes are not Python's."""
    runs = word_characters()
    ranges = "".join(rf"\x{{{ord(run[0]):x}}}-\x{{{ord(run[-1]):x}}}" for run in runs)
    return f"[^{ranges}]+"
