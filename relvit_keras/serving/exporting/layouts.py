"""`FittedParser.layouts`, and so the rules of `language.layout`, in TensorFlow's own ops.

Nothing here loops at run time. The words of a whole batch are numbered through, row by row.
"""

import tensorflow as tf

from relvit_keras import limits
from relvit_keras.language.encoder import QuestionEncoder
from relvit_keras.language.layout import COLOURS, NO_CAPSULE
from relvit_keras.language.words import PADDING
from relvit_keras.serving.exporting.parser import FittedParser
from relvit_keras.serving.exporting.words import word_ids, word_table

_MOST_WORDS = (limits.QUESTION_CHARACTERS + 1) // 2


class GraphParser:
    """From words, (B, parser.max_words), to the layouts that `encoder` describes.

    Of what it holds, a SavedModel must track only `table`.
    """

    def __init__(self, parser: FittedParser, encoder: QuestionEncoder) -> None:
        self.table = word_table(parser.vocabulary)
        self._network, self._weights, self._encoder = parser.network(), parser.weights, encoder

    def __call__(self, words: tf.Tensor) -> tf.Tensor:
        encoder, most = self._encoder, words.shape[1]
        longest = tf.reduce_max(tf.math.count_nonzero(words, axis=1, dtype=tf.int32))
        words = words[:, : tf.maximum(longest, 2)]
        ids = word_ids(words, self.table)
        # As constants, which a server folds and lays out once.
        logits, _ = self._network.stateless_call(list(map(tf.constant, self._weights)), [], ids)
        heads = without_loops(tf.argmax(logits["heads"], -1, tf.int32), most)
        has_capsule = is_word = ids != PADDING
        layouts = layouts_from_heads(heads, is_word, encoder.num_layers, most)
        if encoder.prune:
            is_noun = tf.argmax(logits["is_noun"], -1) == 1
            has_capsule &= ~prunable(words, heads, is_word, is_noun)
        layouts = tf.where(has_capsule[:, None], layouts, NO_CAPSULE)
        margins = [[0, 0], [0, 0], [0, encoder.max_words]]
        cut = tf.pad(layouts, margins, constant_values=NO_CAPSULE)[..., : encoder.max_words]
        return tf.ensure_shape(cut, (None, encoder.num_layers, encoder.max_words))


def without_loops(choices: tf.Tensor, max_words: int) -> tf.Tensor:
    """(B, N), for an N of at most `max_words`."""
    own, starts = _numbers(choices)
    paths = _paths(choices + starts, max_words)
    # A path that long has reached its loop, and the path from there goes all round it.
    first_of_loop = tf.gather(tf.reduce_min(paths, axis=1), paths[:, -1])
    return tf.where(tf.gather(first_of_loop, own) == own, own - starts, choices)


def layouts_from_heads(
    heads: tf.Tensor, is_word: tf.Tensor, num_layers: int, max_words: int
) -> tf.Tensor:
    """Forests, (B, N), as (B, num_layers, N). What it gives for padding means nothing."""
    own, starts = _numbers(heads)
    is_root = heads + starts == own
    root = tf.argmax(is_root & is_word, axis=1, output_type=tf.int32)[:, None]
    joined = tf.where(is_word, tf.where(is_root, root, heads) + starts, own)
    paths = _paths(joined, max_words)

    depths = tf.reduce_sum(tf.cast(paths != paths[:, -1:], tf.int32), axis=1, keepdims=True)
    distances = tf.minimum(tf.range(paths.shape[1]), depths)
    heights = tf.math.unsorted_segment_max(distances, paths, tf.size(own))
    tallest = tf.gather(heights, root + starts)
    levels = tf.range(1, num_layers + 1) + tf.maximum(tallest - num_layers, 0)  # (B, layers)
    # Heights rise along a path, so the words within a level are its first few.
    is_within = tf.gather(tf.gather(heights, paths), own)[:, None] <= levels[..., None, None]
    steps = tf.maximum(tf.reduce_sum(tf.cast(is_within, tf.int32), axis=-1) - 1, 0)
    groups = tf.gather(tf.reshape(paths, [-1]), own[:, None] * paths.shape[1] + steps)
    return groups - starts[:, None]


def prunable(
    words: tf.Tensor, heads: tf.Tensor, is_word: tf.Tensor, is_noun: tf.Tensor
) -> tf.Tensor:
    own, starts = _numbers(heads)
    dependents = tf.math.unsorted_segment_sum(
        tf.cast(is_word, tf.int32), heads + starts, tf.size(own)
    )
    is_colour = tf.reduce_any(tf.strings.lower(words)[..., None] == sorted(COLOURS), axis=-1)
    return (tf.gather(dependents, own) == 0) & ~is_noun & ~is_colour


def in_range(layout: tf.Tensor, words: tf.Tensor) -> tf.Tensor:
    """A request's own `layout`, which fails the request unless each value could be a group's."""
    max_words = words.shape[1]
    # A group has the number of its head, which a question that was cut may have lost.
    ends = tf.where(words[:, -1] == "", max_words, _MOST_WORDS)[:, None, None]
    is_valid = tf.reduce_all((layout >= NO_CAPSULE) & (layout < ends))
    message = (
        f"layout is out of range: each value must be from {NO_CAPSULE} to {max_words - 1}, or to "
        f"{_MOST_WORDS - 1} for a question that fills all {max_words} words"
    )
    with tf.control_dependencies([tf.Assert(is_valid, [message])]):
        return tf.identity(layout)


def _numbers(heads: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    """Each word's number, (B, N), and that of each row's first, (B, 1)."""
    own = tf.reshape(tf.range(tf.size(heads)), tf.shape(heads))
    return own, own[:, :1]


def _paths(heads: tf.Tensor, length: int) -> tf.Tensor:
    """Each word, its head and so on, (B * N, at least `length`). Each step doubles the paths."""
    jumps = tf.reshape(heads, [-1])
    paths = tf.range(tf.size(heads))[:, None]
    while paths.shape[1] < length:
        paths = tf.concat([paths, tf.gather(paths, jumps)], axis=1)
        jumps = tf.gather(jumps, jumps)
    return paths
