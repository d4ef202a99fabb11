"""Tests that the simulated NPU rejects invalid calls. Each case makes one change to a valid call."""

# ruff: noqa: C408  These are keyword arguments.

import pytest
import torch

from tests.daybreak_engine.backends.ascend.check.stand_in import OutsideLimits

pytestmark = pytest.mark.accelerator

BF16, FP16, INT8, INT32 = torch.bfloat16, torch.float16, torch.int8, torch.int32


def ones(*shape, dtype=BF16):
    return torch.ones(shape, dtype=dtype)


def ints(values, dtype=INT32):
    return torch.tensor(values, dtype=dtype)


PAGED = {"actual_seq_lengths_query": ints([2]), "block_table": ints([[1]]), "layout_query": "TND"}
VALID = {
    "rms_norm": dict(input=ones(2, 64), gamma=ones(64)),
    "quant_matmul": dict(
        x1=ones(2, 64, dtype=INT8), x2=ones(64, 32, dtype=INT8), scale=torch.ones(32),
        pertoken_scale=torch.ones(2), output_dtype=BF16,
    ),
    "weight_quant_batchmatmul": dict(
        x=ones(2, 544), weight=ones(544, 4, dtype=INT32), antiquant_scale=ones(17, 32),
        antiquant_group_size=32,
    ),
    "grouped_matmul": dict(
        x=[ones(3, 64)], weight=[ones(2, 64, 4, dtype=INT32)], antiquant_scale=[ones(2, 2, 32)],
        antiquant_offset=[ones(2, 2, 32)], group_list=torch.tensor([1, 2]), group_list_type=1, group_type=0,
        split_item=2, output_dtype=BF16,
    ),
    "fused_infer_attention_score_v2": dict(
        query=ones(2, 2, 128), key=ones(2, 128, 128), value=ones(2, 128, 128), input_layout="TND",
        num_query_heads=2, num_key_value_heads=1, actual_seq_qlen=[2], actual_seq_kvlen=[5], block_size=128,
        block_table=ints([[1]]), sparse_mode=3, atten_mask=ones(2048, 2048, dtype=INT8).triu(1),
    ),
    "lightning_indexer": dict(
        query=ones(2, 4, 128), key=ones(2, 128, 1, 128), weights=ones(2, 4), actual_seq_lengths_key=ints([5]),
        layout_key="PA_BSND", **PAGED,
    ),
    "sparse_flash_attention": dict(
        query=ones(2, 4, 512), key=ones(2, 128, 1, 512), value=ones(2, 128, 1, 512), scale_value=1.0,
        sparse_indices=ints([[[0, -1]], [[4, 1]]]), query_rope=ones(2, 4, 64), key_rope=ones(2, 128, 1, 64),
        actual_seq_lengths_kv=ints([5]), layout_kv="PA_BSND", attention_mode=2, **PAGED,
    ),
    "scatter_nd_update_": dict(input=ones(4, 8), indices=ints([[3]]), updates=ones(1, 8)),
    "moe_init_routing_v2": dict(
        x=ones(1, 8), expert_idx=ints([[0, 2]]), active_num=2, expert_num=3, active_expert_range=[0, 2],
        expert_tokens_num_type=1, expert_tokens_num_flag=True,
    ),
}  # fmt: skip

# Each case is the operator, the changed arguments, and part of the expected error message.
WRONG = [
    ("rms_norm", dict(eps=1e-5), "Unknown keyword argument"),
    ("rms_norm", dict(gamma=1.0), "Expected a value of type 'Tensor'"),
    ("rms_norm", dict(gamma=ones(32)), "length of a row"),
    ("rms_norm", dict(gamma=torch.ones(64)), "input's type"),
    ("rms_norm", dict(input=ones(2, 128)[:, :64]), "contiguous"),
    ("quant_matmul", dict(scale=torch.ones(31)), "each output has a scale"),
    ("quant_matmul", dict(x2=ones(32, 64, dtype=INT8)), "is [K, N]"),
    ("quant_matmul", dict(x1=ones(2, 96, dtype=INT8)), "is [K, N]"),
    ("quant_matmul", dict(x1=ones(2, 64)), "both sides are int8"),
    ("quant_matmul", dict(scale=ones(32, dtype=FP16)), "the scale's type"),
    ("quant_matmul", dict(pertoken_scale=ones(2)), "scales are float32"),
    ("quant_matmul", dict(pertoken_scale=torch.ones(3)), "each row has a scale"),
    ("quant_matmul", dict(x2=ones(64, 70000, dtype=INT8), scale=torch.ones(70000)), "at most 65535"),
    ("quant_matmul", dict(output_dtype=None), "the output has 16 bits"),
    ("quant_matmul", dict(bias=torch.ones(32)), "bias is not modelled"),
    ("weight_quant_batchmatmul", dict(antiquant_group_size=17, antiquant_scale=ones(32, 32)),
     "multiples of 32"),
    ("weight_quant_batchmatmul", dict(antiquant_scale=ones(32, 17)), "scales are [K / group, N]"),
    ("grouped_matmul", dict(group_list=ints([1, 2])), "list is int64"),
    ("grouped_matmul", dict(antiquant_scale=[ones(2, 32, 2)], antiquant_offset=[ones(2, 32, 2)]),
     "scales are [E, K / group, N]"),
    ("grouped_matmul", dict(weight=[ones(2, 64, 32, dtype=INT8)]), "only int4 has groups"),
    ("fused_infer_attention_score_v2", dict(num_heads=2), "Unknown keyword argument"),
    ("fused_infer_attention_score_v2", dict(query=ones(1, 2, 2, 128)), "rank is the layout's"),
    ("fused_infer_attention_score_v2", dict(key=ones(2, 7, 128), value=ones(2, 7, 128), block_size=7),
     "a multiple of 128"),
    ("fused_infer_attention_score_v2", dict(atten_mask=None), "mode 3 has the fixed mask"),
    ("fused_infer_attention_score_v2", dict(block_table=ints([[2]])), "the blocks exist"),
    ("lightning_indexer", dict(sparse_count=2500), "count is supported"),
    ("lightning_indexer", dict(query=ones(2, 4, 64), key=ones(2, 128, 1, 64)), "head size is 128"),
    ("sparse_flash_attention", dict(layout_query="NTD"), "layouts"),
    ("sparse_flash_attention", dict(actual_seq_lengths_kv=[5]), "of type 'Optional[Tensor]'"),
    ("sparse_flash_attention", dict(block_table=torch.tensor([[1]])), "table is int32"),
    ("sparse_flash_attention", dict(query_rope=None, key_rope=None), "both rope parts"),
    ("sparse_flash_attention", dict(attention_mode=0), "attention mode is 2"),
    ("sparse_flash_attention", dict(sparse_indices=ints([[[-1, 0]], [[4, 1]]])), "valid indices come first"),
    ("scatter_nd_update_", dict(indices=ints([[-1]])), "in range"),
    ("moe_init_routing_v2", dict(expert_idx=ints([[0, -1]])), "ids are those of experts"),
]  # fmt: skip


@pytest.mark.parametrize(
    ("name", "change", "words"), WRONG, ids=[f"{name}: {words}" for name, _, words in WRONG]
)
def test_a_wrong_call_is_caught(npu, name, change, words):
    operator = getattr(torch.ops.npu, f"npu_{name}").default
    operator(**VALID[name])
    with pytest.raises((OutsideLimits, RuntimeError)) as error:
        operator(**VALID[name] | change)
    assert words in str(error.value)


@pytest.mark.parametrize(
    "step",
    [torch.Tensor.tolist, torch.Tensor.nonzero, lambda x: int(x[0]), lambda x: x + torch.tensor([1, 2])],
)
def test_a_host_device_sync_in_a_capture_is_caught(npu, step):
    x, options = torch.ones(2), {"pool": None, "auto_dispatch_capture": True, "capture_error_mode": "global"}
    with pytest.raises(OutsideLimits, match="cannot hold"), torch.npu.graph(torch.npu.NPUGraph(), **options):
        step(x)
