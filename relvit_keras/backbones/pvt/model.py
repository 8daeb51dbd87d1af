"""PVTv2, from Wang et al., "PVT v2: Improved Baselines with Pyramid Vision Transformer", 2022."""

from collections.abc import Sequence
from typing import Any

import keras
import numpy as np

from relvit_keras._typing import Shape, Tensor
from relvit_keras.backbones.pvt import layers as pvt_layers
from relvit_keras.backbones.pvt.attention import ReducedAttention
from relvit_keras.backbones.pvt.parts import LayerNorm


class Stage(keras.layers.Layer):
    """A patch embedding that shrinks the grid, blocks, and LayerNorm."""

    def __init__(
        self,
        embedding: pvt_layers.PatchEmbedding,
        blocks: Sequence[pvt_layers.Block],
        epsilon: float,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.embedding = embedding
        self.blocks = list(blocks)
        self.norm = LayerNorm(epsilon=epsilon, dtype=self.dtype_policy, name="norm")

    def build(self, input_shape: Shape) -> None:
        self.embedding.build(input_shape)
        layers: list[keras.Layer] = [*self.blocks, self.norm]
        for layer in layers:
            layer.build((None, None, None, self.embedding.proj.filters))

    def call(self, x: Tensor, training: bool | None = None) -> Tensor:
        x = self.embedding(x)
        for block in self.blocks:
            x = block(x, training=training)
        return self.norm(x)


@keras.saving.register_keras_serializable(package="relvit_keras")
class PVTv2(keras.Model):
    """Maps normalised images of any size to the last stage's features, (B, H', W', C).

    The first stage divides each side by 4, and each later one by 2.

    Args:
        widths: Each stage's channels.
        depths: Its blocks.
        heads: Its attention heads.
        reductions: How much coarser its keys and values are than its queries.
        expansions: How much wider its feed-forward networks are inside.
        drop_path: The last block's stochastic depth, which grows from 0 at the first.
        epsilon: Of LayerNorm.
        conv_epsilon: Of the LayerNorms that follow a convolution, where the authors' model and
            the `transformers` one differ.
    """

    def __init__(
        self,
        widths: Sequence[int],
        depths: Sequence[int],
        heads: Sequence[int],
        reductions: Sequence[int],
        expansions: Sequence[int],
        drop_path: float = 0.1,
        epsilon: float = 1e-6,
        conv_epsilon: float = 1e-5,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self._options = {
            "widths": list(widths),
            "depths": list(depths),
            "heads": list(heads),
            "reductions": list(reductions),
            "expansions": list(expansions),
            "drop_path": drop_path,
            "epsilon": epsilon,
            "conv_epsilon": conv_epsilon,
        }
        dtype = self.dtype_policy
        rates = iter(np.linspace(0, drop_path, sum(depths)).tolist())
        self.stages = []
        for i, width in enumerate(widths):
            size, stride = (3, 2) if i else (7, 4)
            embedding = pvt_layers.PatchEmbedding(
                width, size, stride, conv_epsilon, dtype=dtype, name="embedding"
            )
            blocks = [
                pvt_layers.Block(
                    ReducedAttention(
                        width, heads[i], reductions[i], conv_epsilon, dtype=dtype, name="attn"
                    ),
                    pvt_layers.ConvFeedForward(width, expansions[i], dtype=dtype, name="mlp"),
                    next(rates),
                    epsilon,
                    dtype=dtype,
                    name=f"block{j}",
                )
                for j in range(depths[i])
            ]
            self.stages.append(Stage(embedding, blocks, epsilon, dtype=dtype, name=f"stage{i + 1}"))
        self.build((None, None, None, 3))

    def build(self, input_shape: Shape) -> None:
        channels = 3
        for stage in self.stages:
            if not stage.built:
                stage.build((None, None, None, channels))
            channels = stage.embedding.proj.filters

    def call(self, x: Tensor, training: bool | None = None) -> Tensor:
        for stage in self.stages:
            x = stage(x, training=training)
        return x

    def compute_output_shape(self, input_shape: Shape) -> Shape:
        stride = 2 ** (len(self.stages) + 1)
        sides = (side and -(-side // stride) for side in input_shape[1:3])
        return (input_shape[0], *sides, self.stages[-1].embedding.proj.filters)

    def block_groups(self) -> list[list[keras.Layer]]:
        """Each block, with the embedding before it and the norm after it where it ends a stage."""
        groups: list[list[keras.Layer]] = []
        for stage in self.stages:
            own = [[block] for block in stage.blocks]
            if groups:
                own[0].append(stage.embedding)
            own[-1].append(stage.norm)
            groups += own
        return groups

    def get_config(self) -> dict[str, Any]:
        return keras.layers.Layer.get_config(self) | self._options
