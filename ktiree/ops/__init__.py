"""The operators. `MoE`, `MLP`, `Linear` and `KVCache` are also exported by `ktiree` itself."""

from ktiree.ipc.messages import LayerSignals, TokenQueue
from ktiree.ipc.shared_memory import PageLocked, SharedArray
from ktiree.kvcache.sparse import Sparse
from ktiree.ops.compat.block_attention import BlockAttention
from ktiree.ops.compat.dispatched_experts import DispatchedExperts
from ktiree.ops.dispatching import combine, dispatch, expert_ffn
from ktiree.ops.elementwise import hadamard, quantize_rows, shift_and_smooth
from ktiree.ops.kv_cache import KVCache
from ktiree.ops.matmul import MLP, Linear
from ktiree.ops.moe import MoE
from ktiree.ops.packed_batch import PackedBatch, gather_rows, image_boundaries, merge_rows, split_rows
from ktiree.ops.rows import merge_attention, rms_norm, rope, top_k_routing
from ktiree.ops.sampling import Sampler, top_p_candidates

__all__ = [
    "MLP",
    "BlockAttention",
    "DispatchedExperts",
    "KVCache",
    "LayerSignals",
    "Linear",
    "MoE",
    "PackedBatch",
    "PageLocked",
    "Sampler",
    "SharedArray",
    "Sparse",
    "TokenQueue",
    "combine",
    "dispatch",
    "expert_ffn",
    "gather_rows",
    "hadamard",
    "image_boundaries",
    "merge_attention",
    "merge_rows",
    "quantize_rows",
    "rms_norm",
    "rope",
    "shift_and_smooth",
    "split_rows",
    "top_k_routing",
    "top_p_candidates",
]
