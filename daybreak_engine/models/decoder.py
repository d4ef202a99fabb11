"""Implements the decoder-only transformer that every family uses.

Llama, Qwen2, Qwen3 and DeepSeek run on `DecoderModel` as it is. Other families subclass it to add a vision
encoder, to name their experts' weights, or to replace the layer's residual connections.
"""

from functools import partial

from torch import Tensor

from daybreak_core.architectures.decoder import DecoderSpec
from daybreak_core.architectures.layers import AttentionSpec, GatedDelta, GroupedAttention, Kda, Mla, Mlp, Moe
from daybreak_engine.backends.forward_batch import ForwardBatch
from daybreak_engine.layers.attention import Attention, RotaryEmbedding
from daybreak_engine.layers.basic import Embedding, LmHead, RmsNorm
from daybreak_engine.layers.context import ForwardContext, Residual
from daybreak_engine.layers.context_parallel import split_batch
from daybreak_engine.layers.feed_forward import FeedForward, GatedMlp, MixtureOfExperts
from daybreak_engine.layers.gated_delta import GatedDeltaNet
from daybreak_engine.layers.kda import DeltaAttention
from daybreak_engine.layers.mla import LatentAttention
from daybreak_engine.layers.parameters import WeightScope
from daybreak_engine.models.base import IntermediateTensors, LanguageModel


def build_attention(
    scope: WeightScope, hidden: int, spec: AttentionSpec, index: int
) -> Attention | DeltaAttention | GatedDeltaNet | LatentAttention:
    """Build the attention sublayer of the kind that `spec` describes, for decoder layer number `index`."""
    match spec:
        case GroupedAttention():
            return Attention(scope / "self_attn", hidden, spec, index)
        case GatedDelta():
            return GatedDeltaNet(scope / "linear_attn", hidden, spec, index)
        case Kda():
            return DeltaAttention(scope / "self_attn", hidden, spec, index)
        case Mla():
            return LatentAttention(scope / "self_attn", hidden, spec, index)


class DecoderLayer:
    """Implements a pre-norm decoder layer: attention and then an MLP, each with a residual connection.

    The halves are `forward_attention` and `forward_mlp`. Each returns the residual and its own output without
    adding them, so that the next norm can do the addition in the same kernel.
    """

    def __init__(self, scope: WeightScope, spec: DecoderSpec, index: int, mlp: FeedForward) -> None:
        norm = partial(RmsNorm, size=spec.hidden_size, eps=spec.norm_eps, offset=spec.norm_offset)
        self.ops, self.residual_scale = scope.ops, spec.residual_scale
        self.attention = build_attention(scope, spec.hidden_size, spec.layer_specs[index].attention, index)
        self.attention_norm = norm(scope / "input_layernorm", consumer_weight=self.attention.consumer_weight)
        self.mlp = mlp
        self.mlp_norm = norm(scope / "post_attention_layernorm", consumer_weight=mlp.consumer_weight)

    def forward_attention(self, residual: Residual, context: ForwardContext) -> Residual:
        """Run the first half of the layer: the input norm and attention, which updates the layer's cache."""
        x, normed = self.attention_norm.fused_add(residual, self.residual_scale)
        return [x, self.attention(normed, context)]

    def forward_mlp(self, residual: Residual) -> Residual:
        """Run the second half of the layer: the post-attention norm and the MLP.

        Each token is computed independently, so the caller may pass only some of the batch's tokens.
        """
        x, normed = self.mlp_norm.fused_add(residual, self.residual_scale)
        return [x, self.mlp(normed)]


class DecoderModel(LanguageModel):
    """Implements a causal language model: embeddings, decoder layers, a final norm and the LM head.

    `prefix` is the start of the decoder's tensor names in the checkpoint.
    """

    def __init__(self, root: WeightScope, spec: DecoderSpec, prefix: str = "model") -> None:
        self.ops, self.placement, self.spec, self.num_layers = root.ops, root.placement, spec, spec.num_layers
        scope, hidden = root / prefix, spec.hidden_size
        self.embedding = Embedding(scope / "embed_tokens", spec.vocab_size, hidden)
        self.rotary = RotaryEmbedding(scope, spec.rope) if spec.rope else None
        self.layers = [self.build_layer(scope.layer(index), index) for index in range(spec.num_layers)]
        self.head = self.build_head(scope / "embed_tokens" if spec.tied_embeddings else root / "lm_head")
        self.norm = RmsNorm(scope / "norm", hidden, spec.norm_eps, self.head.weight, spec.norm_offset)
        if spec.has_mtp_layer:
            self.unused_tensors += rf"|.*model\.layers\.{spec.num_layers}\..*"

    def build_layer(self, scope: WeightScope, index: int) -> DecoderLayer:
        """Build one decoder layer. A family overrides this to use its own subclass of `DecoderLayer`."""
        return DecoderLayer(scope, self.spec, index, self.build_mlp(scope, index))

    def build_mlp(self, scope: WeightScope, index: int) -> FeedForward:
        """Build the dense MLP or the mixture of experts of decoder layer number `index`."""
        mlp = self.spec.layer_specs[index].mlp
        if isinstance(mlp, Mlp):
            return GatedMlp(scope / "mlp", self.spec.hidden_size, mlp)
        return self.build_moe(scope, mlp)

    def build_moe(self, scope: WeightScope, moe: Moe) -> FeedForward:
        """Build a layer's mixture of experts. Subclasses override this to use other tensor names."""
        return MixtureOfExperts(scope / "mlp", self.spec.hidden_size, moe)

    def build_head(self, scope: WeightScope) -> LmHead:
        """Build the LM head. A family overrides this to change the logits."""
        return LmHead(scope, self.spec.hidden_size, self.spec.vocab_size)

    def forward(
        self,
        batch: ForwardBatch,
        intermediate: IntermediateTensors | None = None,
        output_rows: Tensor | None = None,
    ) -> Tensor | IntermediateTensors:
        context = self.make_context(batch)
        residual, context.topk_indices = intermediate or (self.embed(batch), None)
        for index in self.placement.layers or range(self.num_layers):
            residual = self.layers[index].forward_attention(residual, context)
            if index == self.num_layers - 1 and output_rows is not None:
                # No cached state depends on the last MLP, so it runs only on the rows that need logits.
                if not len(output_rows):
                    return residual[0][:0, : self.spec.hidden_size]
                residual = [self.ops.take_rows(part, output_rows) for part in residual]
            residual = self.layers[index].forward_mlp(residual)
        if not self.placement.is_last:
            return IntermediateTensors(residual, context.topk_indices)
        return self.final_norm(residual)

    def make_context(self, batch: ForwardBatch) -> ForwardContext:
        """Compute what all layers need for this batch, such as the rotary cosines and sines.

        With decode context parallelism, the context holds this rank's two views of the batch, from
        `split_batch`, in place of `batch` itself.
        """
        context = ForwardContext(batch, self.rotary(batch) if self.rotary else None)
        if self.placement.context.size > 1:
            context.batch, context.local_batch = split_batch(self.ops, self.placement.context, batch)
        return context

    def embed(self, batch: ForwardBatch) -> Residual:
        """Return the first layer's input: the embeddings of the batch's tokens and images."""
        return [self.embedding(batch)]

    def final_norm(self, residual: Residual) -> Tensor:
        """Return the final hidden states: the norm of the residual plus the last MLP's output."""
        _, hidden = self.norm.fused_add(residual, self.spec.residual_scale)
        return hidden
