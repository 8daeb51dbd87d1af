"""TensorFlow, set up for models so small that tracing them takes far longer than running them."""

import tensorflow as tf
from tensorflow.python.util import tf_stack


def trace_quickly():
    # Each op would keep the Python stack that made it, which under pytest is a tenth of the time.
    stack = tf_stack.extract_stack()
    tf_stack.extract_stack = lambda *_, **__: stack
    tf.debugging.disable_traceback_filtering()
    # These only make a graph faster. The passes that place, inline and fuse its ops still run.
    passes = (
        "arithmetic_optimization",
        "constant_folding",
        "loop_optimization",
        "shape_optimization",
    )
    tf.config.optimizer.set_experimental_options(dict.fromkeys(passes, False))
