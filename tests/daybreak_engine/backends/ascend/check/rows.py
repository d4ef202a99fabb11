"""Defines stand-ins for the row-wise operators, and for those that route rows to experts."""

import math

import torch

from tests.daybreak_engine.backends.ascend.check.stand_in import FLOAT, HALF, require, stand_in


@stand_in
def npu_rms_norm(input, gamma, epsilon):
    require(input.dtype in FLOAT and 2 <= input.ndim <= 8, "the input is a float of 2 to 8 dimensions")
    require(gamma.shape == input.shape[-1:], "gamma has the length of a row")
    require(gamma.dtype == input.dtype, "gamma has the input's type")
    inverse = (input.float().square().mean(-1, keepdim=True) + epsilon).rsqrt()
    return (input * inverse * gamma).to(input.dtype), inverse


@stand_in
def npu_add_rms_norm(x1, x2, gamma, epsilon):
    require((x1.shape, x1.dtype) == (x2.shape, x2.dtype), "the terms have one shape and type")
    return *npu_rms_norm(x1 + x2, gamma, epsilon), x1 + x2


@stand_in
def npu_rotary_mul(input, r1, r2, rotary_mode):
    require(input.ndim == 4 and input.dtype in FLOAT, "the input is a float of 4 dimensions")
    batch, tokens, heads, size = input.shape
    require(r1.shape == r2.shape == (1, tokens, 1, size), "the cosines and sines span the whole head")
    require(r1.dtype == r2.dtype == input.dtype, "the cosines and sines have the input's type")
    require(size % 2 == 0 and size < 896 and batch * heads < 1000, "the heads are few, even and short")
    require(rotary_mode in ("half", "interleave"), "the mode is known")
    if rotary_mode == "half":
        partners = torch.cat([-input[..., size // 2 :], input[..., : size // 2]], -1)
    else:
        partners = torch.stack([-input[..., 1::2], input[..., ::2]], -1).flatten(-2)
    return r1 * input + r2 * partners


@stand_in
def npu_swiglu(input):
    return npu_clipped_swiglu(input, 1.0, math.inf, 0.0, False)


@stand_in
def npu_clipped_swiglu(x, alpha, limit, bias, interleaved):
    require(x.dtype in FLOAT and x.ndim > 1 and x.shape[-1] % 2 == 0, "rows are floats of an even length")
    gate, up = (x[..., ::2].float(), x[..., 1::2].float()) if interleaved else x.float().chunk(2, -1)
    gate = gate.clamp_max(limit)
    return (gate * (alpha * gate).sigmoid() * (up.clamp(-limit, limit) + bias)).to(x.dtype)


@stand_in
def npu_dynamic_quant(input):
    require(input.dtype in HALF and input.ndim >= 2, "the input has 16 bits and 2 dimensions or more")
    scales = input.float().abs().amax(-1) / 127
    return (input / scales[..., None]).nan_to_num().round().to(torch.int8), scales


@stand_in
def npu_scatter_nd_update_(input, indices, updates):
    require(input.dtype in FLOAT and updates.dtype == input.dtype, "the updates have the table's type")
    require(indices.dtype in (torch.int32, torch.int64), "indices are int32 or int64")
    require(indices.shape == (len(updates), 1) and updates.shape[1:] == input.shape[1:], "one row each")
    require(indices.min() >= 0 and indices.max() < len(input), "indices are in range")
    # The device does not define which of two writes to one row wins, so pick the opposite of torch's choice.
    input[indices[:, 0].flip(0)] = updates.flip(0)
    return input


@stand_in
def npu_moe_gating_top_k(
    x, k, bias, k_group, group_count, group_select_mode, norm_type, routed_scaling_factor
):
    require(x.ndim == 2 and x.dtype in FLOAT and x.shape[1] % group_count == 0, "the groups are equal")
    members = x.shape[1] // group_count
    require(members > 2 and math.ceil(members / 32) * 32 * group_count <= 2048, "the experts fit")
    require(1 <= k_group <= group_count and 1 <= k <= k_group * members, "the chosen groups hold k")
    require(bias is None or (bias.shape, bias.dtype) == (x.shape[1:], x.dtype), "the bias is like a row")
    weights = x.float().sigmoid() if norm_type else x.float().softmax(1)
    scores = (weights if bias is None else weights + bias).unflatten(1, (group_count, members))
    ranks = scores.topk(1 + group_select_mode).values.sum(2).argsort(descending=True).argsort()
    topk_ids = scores.masked_fill(ranks[..., None] >= k_group, -math.inf).flatten(1).topk(k).indices
    topk_weights = weights.gather(1, topk_ids)
    topk_weights = topk_weights / topk_weights.sum(1, keepdim=True) if norm_type else topk_weights
    return (topk_weights * routed_scaling_factor).to(x.dtype), topk_ids.int(), torch.full(x.shape, math.nan)


@stand_in
def npu_moe_init_routing_v2(
    x, expert_idx, active_num, expert_num, expert_tokens_num_type, expert_tokens_num_flag, quant_mode,
    active_expert_range,
):  # fmt: skip
    (first, last), ids = active_expert_range, expert_idx.flatten()
    require(x.ndim == 2 and x.dtype in FLOAT, "rows are floats")
    require(expert_idx.dtype == torch.int32 and expert_idx.shape[:-1] == x.shape[:1], "ids are int32 [T, k]")
    require(ids.min() >= 0 and ids.max() < expert_num, "ids are those of experts")
    require(0 <= first < last <= expert_num <= 10240, "the range lies among the experts")
    require(active_num == len(ids) and quant_mode in (-1, 1), "nothing is dropped, or statically quantized")
    require(expert_tokens_num_type == 1 and expert_tokens_num_flag, "counts are asked for")
    is_local = (ids >= first) & (ids < last)
    order = ids.masked_fill(~is_local, expert_num).argsort(stable=True)
    rows = x[order // expert_idx.shape[1]].masked_fill(~is_local[order, None], math.nan)
    rows, scales = npu_dynamic_quant(rows) if quant_mode == 1 else (rows, torch.full(ids.shape, math.nan))
    counts = ids.bincount(minlength=expert_num)[first:last]
    return rows, order.argsort().int().masked_fill(~is_local, -1), counts, scales


@stand_in
def npu_moe_token_unpermute(permuted_tokens, sorted_indices, probs):
    require(permuted_tokens.dtype in FLOAT and probs.dtype == permuted_tokens.dtype, "one float type")
    require(sorted_indices.dtype == torch.int32 and sorted_indices.shape == (probs.numel(),), "int32 [T * k]")
    require(sorted_indices.min() >= 0 and sorted_indices.max() < len(permuted_tokens), "indices are in range")
    require(probs.shape[1] <= 512, "k is at most 512")
    rows = permuted_tokens[sorted_indices].float().unflatten(0, probs.shape)
    return (rows * probs[..., None]).sum(1).to(probs.dtype)
