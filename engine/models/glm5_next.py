"""GLM-5.3."""

from collections.abc import Iterator, Sequence
from functools import partial

import torch
from torch import Tensor

from engine.batch import Batch
from engine.layers.basic import LayerNorm, Linear, RmsNorm
from engine.layers.context import Context, Residual
from engine.layers.feed_forward import GatedMlp
from engine.layers.patches import GridRotary, attend_within, cut_patches, in_merge_order
from engine.layers.residuals import HyperConnection
from engine.models.hybrid import Hybrid
from engine.parameters import Scope
from families import glm5_next
from families.layers import Mlp
from quant.schemes import Precision


class Block:
    def __init__(self, scope: Scope, spec: glm5_next.GlmVit) -> None:
        hidden = spec.hidden_size
        self.ops, self.head_size = scope.ops, hidden // spec.heads
        self.attention_norm = RmsNorm(scope / "norm1", hidden, spec.norm_eps)
        self.qkv = Linear(scope / "attn.qkv", hidden, 3 * hidden, spec.bias)
        self.query_norm = RmsNorm(scope / "attn.q_norm", self.head_size, spec.norm_eps)
        self.key_norm = RmsNorm(scope / "attn.k_norm", self.head_size, spec.norm_eps)
        self.output = Linear(scope / "attn.proj", hidden, hidden, spec.bias)
        self.mlp = GatedMlp(scope / "mlp", hidden, Mlp(spec.mlp_size, spec.gating), spec.bias)
        self.mlp_norm = RmsNorm(scope / "norm2", hidden, spec.norm_eps, self.mlp.reader)

    def __call__(self, x: Tensor, angles: Tensor, lengths: Sequence[int]) -> Tensor:
        ops, size = self.ops, self.head_size
        q, k, v = self.qkv(self.attention_norm(x)).chunk(3, dim=1)
        q, k = self.query_norm(q.unflatten(1, (-1, size))), self.key_norm(k.unflatten(1, (-1, size)))
        for part in (q, k):
            ops.rotate(part.unflatten(1, (-1, size)), angles)
        x, normed = self.mlp_norm.of_sum([x, self.output(attend_within(ops, q, k, v, size, lengths))])
        return ops.add(x, self.mlp(normed))


class Tower:
    def __init__(self, scope: Scope, spec: glm5_next.GlmVit, text_size: int) -> None:
        self.ops, self.spec = scope.ops, spec
        hidden, patch, merge = spec.hidden_size, spec.patch_size, spec.merge_size
        patches = (scope / "patch_embed.proj").at(Precision.FLOAT)
        self.patch_embedding = Linear(patches, (3, spec.frames, patch, patch), hidden, bias=True)
        self.rotary = GridRotary(scope, hidden // spec.heads, spec.rope_theta, merge)
        self.blocks = [Block(scope / "blocks" / number, spec) for number in range(spec.layers)]
        self.norm = RmsNorm(scope / "post_layernorm", hidden, spec.norm_eps)
        self.downsample = Linear(scope / "downsample", (hidden, merge, merge), text_size, bias=True)
        self.projection = Linear(scope / "merger.proj", text_size, text_size)
        self.projection_norm = LayerNorm(scope / "merger.post_projection_norm", text_size, 1e-5)
        self.mlp = GatedMlp(scope / "merger", text_size, Mlp(spec.projector_size, spec.gating))

    def __call__(self, pictures: Sequence[Tensor]) -> Iterator[Tensor | None]:
        spec = self.spec
        grids = [cut_patches(pixels, spec.patch_size) for pixels in pictures]
        shapes, lengths = [grid.shape[:2] for grid in grids], [grid.shape[:2].numel() for grid in grids]
        patches = torch.cat([in_merge_order(grid, spec.merge_size) for grid in grids])
        x = self.patch_embedding(patches[:, :, None].expand(-1, -1, spec.frames, -1, -1).flatten(1))
        angles = torch.cat([torch.cat(self.rotary(*shape), dim=-1).flatten(1) for shape in shapes])
        for block in self.blocks:
            x = block(x, angles, lengths)
            yield None
        squares = self.norm(x).view(-1, spec.merge_size**2, spec.hidden_size).transpose(1, 2).flatten(1)
        yield self.mlp(
            self.ops.activate(self.projection_norm(self.projection(self.downsample(squares))), "gelu")
        )


class Glm5Next(Hybrid):
    def __init__(self, root: Scope, spec: glm5_next.Glm5Next) -> None:
        super().__init__(root, spec, prefix="model.language_model")
        self.streams, sizes = spec.connections.streams, (spec.hidden_size, spec.connections, spec.norm_eps)
        self.connections = [
            [HyperConnection(layer.scope, name, *sizes) for name in ("hc_attn", "hc_ffn")]
            for layer in self.layers
        ]
        self.ones = torch.ones(1, self.streams, device=self.ops.device)
        self.mean = self.ones / self.streams
        self.tower = Tower((root / "model.visual").for_vision(), spec.tower, spec.hidden_size)

    def embed(self, batch: Batch) -> Residual:
        return [self.ops.combine([self.embedding(batch)], self.ones.expand(len(batch.tokens), -1))]

    def layer(self, number: int, residual: Residual, context: Context) -> Residual:
        layer, (around_attention, around_mlp) = self.layers[number], self.connections[number]
        x = around_attention(residual[0], partial(layer.attend, context=context))
        return [around_mlp(x, layer.feed_forward)]

    def finish(self, residual: Residual) -> Tensor:
        (x,) = residual
        return self.ops.combine(x.chunk(self.streams, dim=1), self.mean.expand(len(x), -1))
