"""Qwen3 MoE. Dense Qwen2 and Qwen3 models run as Llama."""

from daybreak_core.architectures.families import qwen
from daybreak_engine.layers.feed_forward import FeedForward, MixtureOfExperts
from daybreak_engine.models.llama import Llama
from daybreak_engine.weights.parameters import Scope


class Qwen3Moe(Llama):
    spec: qwen.Qwen3Moe

    def feed_forward(self, scope: Scope, layer: int) -> FeedForward:
        if layer in self.spec.dense_layers:
            return super().feed_forward(scope, layer)
        return MixtureOfExperts(scope / "mlp", self.spec.hidden_size, self.spec.moe)
