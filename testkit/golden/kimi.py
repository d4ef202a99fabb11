"""Implements Kimi K3.1 in plain torch, independently of the engine, as a model's authors might.

    python -m testkit.golden.kimi CHECKPOINT OUT.safetensors

It writes a golden file for `daybreak verify`, following only the documented format. A test checks it against
the results of llama.cpp and mlx-vlm that lie beside this file.
"""

import hashlib
import json
import sys
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from safetensors.torch import load_file, save_file

from testkit.golden import golden_image, read_golden

VISION_EPS = torch.finfo(torch.float32).eps


class Kimi:
    """Runs Kimi K3.1's forward pass, and records every module's input and output in `points`."""

    def __init__(self, folder):
        self.weights, self.points = load_file(folder / "model.safetensors"), {}
        config = json.loads((folder / "config.json").read_text())
        self.text, self.vision = config["text_config"], config["vision_config"]
        self.placeholder, self.eps = config["media_placeholder_token_id"], self.text["rms_norm_eps"]

    def keep(self, name, x, y):
        self.points |= {f"{name}.input": x, f"{name}.output": y}
        return y

    def linear(self, name, x):
        return self.keep(name, x, x @ self.weights[f"{name}.weight"].T)

    def norm(self, name, x, eps=None):
        eps = self.points[f"{name}.epsilon"] = torch.tensor(eps or self.eps)
        scale = (x.square().mean(-1, keepdim=True) + eps).rsqrt()
        return self.keep(name, x, x * scale * self.weights[f"{name}.weight"])

    def situ(self, gate, up):
        a, c = self.text["activation_situ_beta"], self.text["activation_situ_linear_beta"]
        return a * (gate / a).tanh() * gate.sigmoid() * c * (up / c).tanh()

    def mlp(self, name, x):
        hidden = self.situ(self.linear(f"{name}.gate_proj", x), self.linear(f"{name}.up_proj", x))
        return self.linear(f"{name}.down_proj", hidden)

    def moe(self, name, layer, x):
        p = self.linear(f"{name}.gate", x).sigmoid()
        biased = p + self.weights[f"{name}.gate.e_score_correction_bias"]
        topk_ids = biased.topk(self.text["num_experts_per_token"]).indices
        topk_weights = F.normalize(p.gather(1, topk_ids), p=1) * self.text["routed_scaling_factor"]
        narrow = self.linear(f"{name}.routed_expert_down_proj", x)
        total = torch.zeros_like(narrow)
        for expert in range(p.shape[1]):
            gate, down, up = (self.weights[f"{name}.experts.{expert}.w{n}.weight"].T for n in (1, 2, 3))
            expert_weight = (topk_weights * (topk_ids == expert)).sum(1, keepdim=True)
            total += expert_weight * (self.situ(narrow @ gate, narrow @ up) @ down)
        self.keep(point := f"layers.{layer}.experts", narrow, total)
        self.points |= {f"{point}.chosen": topk_ids, f"{point}.shares": topk_weights}
        wide = self.linear(f"{name}.routed_expert_up_proj", self.norm(f"{name}.routed_expert_norm", total))
        return wide + self.mlp(f"{name}.shared_experts", x)

    def kda(self, name, x):
        settings = self.text["linear_attn_config"]
        heads, size = settings["num_heads"], settings["head_dim"]

        def convolved(part):
            y, kernel = self.linear(f"{name}.{part}_proj", x), self.weights[f"{name}.{part}_conv1d.weight"]
            y = F.conv1d(F.pad(y.T, (kernel.shape[2] - 1, 0)), kernel, groups=len(kernel)).T
            return F.silu(y).unflatten(1, (heads, size))

        q, k, v = map(convolved, "qkv")
        q, k = (y * (y.square().sum(-1, keepdim=True) + 1e-6).rsqrt() for y in (q, k))
        z = (
            self.linear(f"{name}.f_b_proj", self.linear(f"{name}.f_a_proj", x))
            + self.weights[f"{name}.dt_bias"]
        )
        rates = self.weights[f"{name}.A_log"][:heads, None].exp()
        decays = (settings["gate_lower_bound"] * (rates * z.view_as(q)).sigmoid()).exp()
        strengths, state, rows = (
            self.linear(f"{name}.b_proj", x).sigmoid(),
            torch.zeros(heads, size, size),
            [],
        )
        for t in range(len(x)):
            state = decays[t, :, :, None] * state
            surprise = v[t] - torch.einsum("hk,hkv->hv", k[t], state)
            state = state + torch.einsum("h,hk,hv->hkv", strengths[t], k[t], surprise)
            rows.append(torch.einsum("hk,hkv->hv", q[t] * size**-0.5, state))
        mixed = self.norm(f"{name}.o_norm", torch.stack(rows)).flatten(1)
        return self.linear(f"{name}.o_proj", mixed * self.linear(f"{name}.g_proj", x).sigmoid())

    def select(self, name, layer, x, narrow_queries, causal):
        settings, key = self.text["dsa_config"], self.linear(f"{name}.wk", x)
        q = self.linear(f"{name}.wq_b", narrow_queries).unflatten(1, (settings["index_num_heads"], -1))
        affine = (self.weights[f"{name}.k_norm.{part}"] for part in ("weight", "bias"))
        k = self.keep(f"{name}.k_norm", key, F.layer_norm(key, key.shape[1:], *affine, 1e-6))
        scores = torch.einsum("th,ths->ts", self.linear(f"{name}.weights_proj", x), (q @ k.T).relu())
        best = scores.masked_fill(~causal, -torch.inf).topk(min(settings["index_topk"], len(x))).indices
        self.points[f"layers.{layer}.selection"] = best
        return causal & torch.zeros_like(causal).scatter(1, best, True)

    def mla(self, name, layer, x):
        heads, rank, size = (
            self.text[k] for k in ("num_attention_heads", "kv_lora_rank", "qk_nope_head_dim")
        )
        narrow_queries = self.norm(f"{name}.q_a_layernorm", self.linear(f"{name}.q_a_proj", x))
        q = self.linear(f"{name}.q_b_proj", narrow_queries).unflatten(1, (heads, -1))
        latent, common = self.linear(f"{name}.kv_a_proj_with_mqa", x).tensor_split([rank], dim=1)
        both = self.linear(f"{name}.kv_b_proj", self.norm(f"{name}.kv_a_layernorm", latent))
        k, v = both.unflatten(1, (heads, -1)).tensor_split([size], dim=2)
        k = torch.cat([k, common[:, None].expand(-1, heads, -1)], dim=2)
        causal = torch.ones(len(x), len(x), dtype=torch.bool).tril()
        mixed = attend(q, k, v, self.select(f"{name}.indexer", layer, x, narrow_queries, causal))
        return self.linear(f"{name}.o_proj", mixed * self.linear(f"{name}.g_proj", x).sigmoid())

    def mix(self, name, sums):
        parts = torch.stack(sums, dim=1)
        normed = F.rms_norm(parts, parts.shape[2:], self.weights[f"{name}_res_norm.weight"], self.eps)
        return ((normed @ self.weights[f"{name}_res_proj.weight"].T).softmax(1) * parts).sum(1)

    def encode_image(self, image):
        """Return an image's embeddings, with patches in reading order. The image must need no scaling."""
        patch, heads = self.vision["patch_size"], self.vision["vt_num_attention_heads"]
        pixels = torch.tensor(np.array(image)).permute(2, 0, 1) / 255
        pixels = F.pad(pixels, (0, -image.width % (2 * patch), 0, -image.height % (2 * patch))) * 2 - 1
        grid = F.conv2d(pixels, self.weights["vision_tower.patch_embed.proj.weight"], stride=patch)
        table = self.weights["vision_tower.patch_embed.pos_emb.weight"].permute(2, 0, 1)
        x = (grid + F.interpolate(table[None], grid.shape[1:], mode="bilinear")[0]).flatten(1).T
        (rows, columns), pairs = grid.shape[1:], self.vision["qkv_hidden_size"] // heads // 4
        positions = torch.cartesian_prod(torch.arange(rows), torch.arange(columns)).flip(1)
        angles = (positions[:, None] * 10000 ** (-torch.arange(pairs)[:, None] / pairs)).flatten(1)
        turns = torch.polar(torch.ones(()), angles)[:, None]
        for number in range(self.vision["vt_num_hidden_layers"]):
            name = f"vision_tower.encoder.blocks.{number}"
            qkv = self.linear(f"{name}.wqkv", self.norm(f"{name}.norm0", x, VISION_EPS))
            q, k, v = qkv.unflatten(1, (3, heads, -1)).unbind(1)
            q, k = (
                torch.view_as_real(torch.complex(y[..., ::2], y[..., 1::2]) * turns).flatten(2)
                for y in (q, k)
            )
            x = x + self.linear(f"{name}.wo", attend(q, k, v, None))
            hidden = self.linear(f"{name}.mlp.fc0", self.norm(f"{name}.norm1", x, VISION_EPS))
            x = x + self.linear(f"{name}.mlp.fc1", F.gelu(hidden, approximate="tanh"))
        x = self.norm("vision_tower.encoder.final_layernorm", x, VISION_EPS)
        merged = x.reshape(rows // 2, 2, columns // 2, 2, -1).transpose(1, 2).reshape(len(x) // 4, -1)
        x = self.linear("mm_projector.proj.2", F.gelu(self.linear("mm_projector.proj.0", merged)))
        return self.norm("mm_projector.post_norm", x, self.vision["projector_ln_eps"])

    def __call__(self, tokens, image=None):
        root, tokens = "language_model.model", torch.tensor(tokens)
        bank, running = [], self.weights[f"{root}.embed_tokens.weight"][tokens]
        if image:
            positions = (tokens == self.placeholder).nonzero()[:, 0]
            running[positions] = self.points["image_embeddings"] = self.encode_image(image)
            self.points |= {"image": torch.tensor(np.array(image)), "image_positions": positions}
        for layer in range(self.text["num_hidden_layers"]):
            name = f"{root}.layers.{layer}"
            x = self.norm(f"{name}.input_layernorm", self.mix(f"{name}.self_attention", [*bank, running]))
            if layer % self.text["attn_res_block_size"] == 0:
                bank, running = [*bank, running], 0
            is_linear = layer + 1 in self.text["linear_attn_config"]["kda_layers"]
            attention = f"{name}.self_attn"
            running = running + (self.kda(attention, x) if is_linear else self.mla(attention, layer, x))
            x = self.norm(f"{name}.post_attention_layernorm", self.mix(f"{name}.mlp", [*bank, running]))
            is_dense = layer < self.text["first_k_dense_replace"]
            running = running + (
                self.mlp(f"{name}.mlp", x) if is_dense else self.moe(f"{name}.block_sparse_moe", layer, x)
            )
        x = self.norm(f"{root}.norm", self.mix(f"{root}.output_attn", [*bank, running]))
        self.points |= {"tokens": tokens, "logits": x @ self.weights["language_model.lm_head.weight"].T}
        return self.points["logits"]


def attend(q, k, v, seen):
    scores = torch.einsum("thd,shd->hts", q, k) * q.shape[2] ** -0.5
    weights = (scores if seen is None else scores.masked_fill(~seen, -torch.inf)).softmax(2)
    return torch.einsum("hts,shd->thd", weights, v).flatten(1)


def write_kimi_golden(folder, path):
    model = Kimi(folder)
    model(read_golden("kimi_k31")["prompt"][:100] + read_golden("vision")["prompt"], golden_image())
    digests = {name: hashlib.sha256(x.numpy().tobytes()).hexdigest() for name, x in model.weights.items()}
    metadata = {"daybreak_golden": "1", "source": "testkit/golden/kimi.py", "sha256": json.dumps(digests)}
    save_file({name: x.contiguous().clone() for name, x in model.points.items()}, path, metadata)
    return path


if __name__ == "__main__":
    write_kimi_golden(*map(Path, sys.argv[1:]))
