"""`data.prepare_image`, in TensorFlow's own ops."""

import tensorflow as tf

from relvit_keras.choices import PADDING_LEVEL
from relvit_keras.serving.exporting.orientation import upright
from relvit_keras.serving.protocol import MAX_PIXELS

_JPEG, _PNG = b"\xff\xd8\xff", b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR"
_SIDE_BY_SIDE = 4  # Each may be a few hundred megabytes while it is decoded.


def decode_images(image_bytes: tf.Tensor, size: int, framing: str) -> tf.Tensor:
    """Encoded images, (B,), as pixels from 0 to 255, (B, size, size, 3)."""
    return tf.map_fn(
        lambda encoded: _resize(_decode(encoded, size), size, framing),
        image_bytes,
        fn_output_signature=tf.TensorSpec((size, size, 3)),
        parallel_iterations=_SIDE_BY_SIDE,
    )


def _decode(encoded: tf.Tensor, size: int) -> tf.Tensor:
    is_jpeg, is_png = (tf.strings.substr(encoded, 0, len(mark)) == mark for mark in (_JPEG, _PNG))
    with tf.control_dependencies([tf.Assert(is_jpeg | is_png, ["image_bytes is no JPEG or PNG"])]):
        sides = tf.cond(is_jpeg, lambda: _jpeg_sides(encoded), lambda: _png_sides(encoded))
    # Resizing stretches a thin side first, so it costs as much as one of `size`.
    pixels = tf.reduce_prod(tf.maximum(tf.cast(sides, tf.float64), size))
    excess = [f"the image is past the limit of {MAX_PIXELS:,} pixels; its sides are", sides]
    with tf.control_dependencies([tf.Assert(pixels <= MAX_PIXELS, excess)]):
        return tf.cond(
            is_jpeg, lambda: _decode_jpeg(encoded), lambda: _on_white(_decode_png(encoded))
        )


def _decode_jpeg(encoded: tf.Tensor) -> tf.Tensor:
    # The default transform is faster, and some levels away from Pillow's.
    return upright(tf.io.decode_jpeg(encoded, 3, dct_method="INTEGER_ACCURATE"), encoded)


def _jpeg_sides(encoded: tf.Tensor) -> tf.Tensor:
    return tf.io.extract_jpeg_shape(encoded, tf.int64)[:2]


def _png_header(encoded: tf.Tensor) -> tf.Tensor:
    """Four bytes of width, four of height, and the bits in a sample."""
    header = tf.io.decode_raw(tf.strings.substr(encoded, len(_PNG), 9), tf.uint8, fixed_length=9)
    return tf.cast(header, tf.int64)


def _png_sides(encoded: tf.Tensor) -> tf.Tensor:
    digits = tf.reshape(_png_header(encoded)[:8], (2, 4))
    return tf.reduce_sum(digits * [2**24, 2**16, 2**8, 1], axis=1)[::-1]


def _decode_png(encoded: tf.Tensor) -> tf.Tensor:
    rgba = tf.io.decode_png(encoded, 4)
    # An opaque file of 1, 2 or 4 bits comes back with an alpha of 1, 3 or 15.
    full = tf.cast(2 ** tf.minimum(_png_header(encoded)[8], 8) - 1, tf.uint8)
    is_opaque = tf.reduce_all(rgba[..., 3] == full)
    return tf.maximum(rgba, tf.cast(is_opaque, tf.uint8) * [0, 0, 0, 255])


def _on_white(rgba: tf.Tensor) -> tf.Tensor:
    ink, alpha = tf.cast(255 - rgba[..., :3], tf.uint16), tf.cast(rgba[..., 3:], tf.uint16)
    return 255 - tf.cast((ink * alpha + 127) // 255, tf.uint8)


def _resize(pixels: tf.Tensor, size: int, framing: str) -> tf.Tensor:
    if framing == "crop":
        height, width = tf.unstack(tf.shape(pixels)[:2], 2)
        side = tf.minimum(height, width)
        top, left = (height - side) // 2, (width - side) // 2
        pixels = pixels[top : top + side, left : left + side]
    sides = (size, size)
    if framing == "pad":
        shape = tf.shape(pixels, tf.int64)[:2]
        sides = tf.cast(tf.maximum(shape * size // tf.reduce_max(shape), 1), tf.int32)
    resized = tf.clip_by_value(tf.image.resize(pixels, sides, "bicubic", antialias=True), 0, 255)
    if framing != "pad":
        return resized
    margins = [[(size - side) // 2, (size - side + 1) // 2] for side in tf.unstack(sides, 2)]
    return tf.pad(resized, [*margins, [0, 0]], constant_values=PADDING_LEVEL)
