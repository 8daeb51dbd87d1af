"""The capsule layer."""

import keras
from keras import ops

from relvit_keras._typing import Shape, Tensor
from relvit_keras.errors import InputError
from relvit_keras.layers.parts import max_pool
from relvit_keras.layers.routing import RoutedLayer


@keras.saving.register_keras_serializable(package="relvit_keras")
class LinguisticRoutingCapsule(RoutedLayer):
    """A capsule layer that merges capsules as their words merge in a question's parse tree.

        x'[j] = activation(sum over i of routing[i, j] * W[i, j] x[i])

    Each capsule prefers some parents, by two Dense layers and a softmax. Capsules whose words are
    in one group are drawn to the same parent, and others to different ones.
    `LoopyBeliefPropagation` settles the two into the routing.

    Equations 2 to 8 of Cao et al., "Linguistically Routing Capsule Network", ICCV 2021.

    Args:
        num_capsules: K', the number of output capsules.
        capsule_dim: D', the number of channels in each output capsule.
        kernel_size: Makes each W a convolution of this size, and each capsule a feature map that is
            routed whole. With None, each W is a matrix.
        routing: `"parser"`, or an ablation from the paper's Table 5. `"learned"` predicts each
            pair's score from its two capsules, and `"unary"` has no such scores. `"scale"` also
            drops the softmax, `"mul"` has a sigmoid gate for each channel instead, and `"none"`
            weighs all votes alike.
        strength: Multiplies the pairwise scores (Table 4).
        iterations: The number of rounds of belief propagation.
        unary_units: The width of the hidden Dense layer.
        activation: The activation that is applied to the weighted sum.
        return_routing: Return the routing too, (B, K, K'). A call can also ask for it.

    Call arguments:
        capsules: (B, H, W, K, D) with a kernel. Without one (B, K, D), or (B, regions, K, D), where
            each region routes alone, and the words and routing come out with that axis too.
        words: (B, K, L), how much of each word each capsule holds: from `initial_words(mask)`, or
            from the layer before.
        layout_level: (B, L), this layer's row of the layout.
        capsule_mask: (B, K). Where it is false a capsule neither votes nor sways another, and its
            row of the routing is 0.

    Returns:
        The next layer's capsules, and their words in float32.

    Example:

    >>> layer = LinguisticRoutingCapsule(num_capsules=2, capsule_dim=8)
    >>> level = ops.array([[0, 0, 2, -1]])  # Two words to merge, one apart, and padding.
    >>> words = layer.initial_words(level >= 0)
    >>> capsules, words = layer(ops.ones((1, 4, 5)), words, level, capsule_mask=level >= 0)
    >>> tuple(capsules.shape), tuple(words.shape)
    ((1, 2, 8), (1, 2, 4))
    """

    def build(self, capsules_shape: Shape) -> None:
        ranks, wanted = ((5,), "(B, H, W, K, D)") if self.kernel_size else ((3, 4), "(B, K, D)")
        if len(capsules_shape) not in ranks or None in capsules_shape[-2:]:
            raise InputError(
                f"with kernel_size={self.kernel_size}, capsules must be {wanted} with K and D "
                f"known; got {capsules_shape}"
            )
        count, channels = capsules_shape[-2:]
        window = (self.kernel_size,) * 2 if self.kernel_size else ()
        self.kernel = self._add_kernel(
            (count, *window, channels, self.num_capsules, self.capsule_dim),
            fan_in=channels * (self.kernel_size or 1) ** 2,
        )
        self._build_routing(channels)

    def call(
        self,
        capsules: Tensor,
        words: Tensor,
        layout_level: Tensor,
        capsule_mask: Tensor | None = None,
        return_routing: bool | None = None,
    ) -> tuple[Tensor, ...]:
        capsules, words = ops.cast(capsules, self.compute_dtype), ops.cast(words, "float32")
        summaries = _pool_maps(capsules) if self.kernel_size else capsules
        weights = self._route(summaries, words, layout_level, capsule_mask)
        combine = self._convolve if self.kernel_size else self._transform
        totals = combine(capsules, ops.cast(weights, self.compute_dtype))
        return self._outputs(totals, weights, words, return_routing)

    def _transform(self, capsules: Tensor, weights: Tensor) -> Tensor:
        leading = "br"[: len(capsules.shape) - 2]
        votes = ops.einsum(f"{leading}id,idje->{leading}ije", capsules, self._cast_kernel())
        return ops.sum(votes * weights, axis=-3)

    def _convolve(self, capsules: Tensor, weights: Tensor) -> Tensor:
        _, height, width, count, _ = ops.shape(capsules)
        kernels = ops.reshape(self._cast_kernel(), (*self.kernel.shape[:-2], -1))
        # A weight for each channel: its gradient then sums along whole rows, which is faster.
        weights = weights * ops.ones((self.capsule_dim,), weights.dtype)
        weights = ops.reshape(weights, (-1, 1, 1, count, kernels.shape[-1]))
        # A loop, as TensorFlow on a CPU has no gradient for a grouped convolution.
        totals = sum(
            ops.conv(capsules[..., i, :], kernels[i], padding="same", data_format="channels_last")
            * weights[..., i, :]
            for i in range(count)
        )
        return ops.reshape(totals, (-1, height, width, self.num_capsules, self.capsule_dim))


def _pool_maps(capsules: Tensor) -> Tensor:
    """(B, H, W, K, D) -> (B, K, D)."""
    _, height, width, count, channels = ops.shape(capsules)
    pooled = max_pool(ops.reshape(capsules, (-1, height * width, count * channels)))
    return ops.reshape(pooled, (-1, count, channels))
