"""Qwen3 MoE. Dense Qwen2 and Qwen3 models run as Llama."""

from engine.layers.feed_forward import FeedForward, MixtureOfExperts
from engine.models.llama import Llama
from engine.parameters import Scope
from families import qwen


class Qwen3Moe(Llama):
    spec: qwen.Qwen3Moe

    def feed_forward(self, scope: Scope, layer: int) -> FeedForward:
        if layer in self.spec.dense_layers:
            return super().feed_forward(scope, layer)
        return MixtureOfExperts(scope / "mlp", self.spec.hidden_size, self.spec.moe)
