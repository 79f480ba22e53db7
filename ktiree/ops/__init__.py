"""The operators. `MoE`, `MLP`, `Linear` and `KVCache` are also exported by `ktiree` itself."""

from ktiree.ops.dispatching import combine, dispatch, expert_ffn
from ktiree.ops.kv_cache import KVCache
from ktiree.ops.matmul import MLP, Linear
from ktiree.ops.moe import MoE
from ktiree.ops.rows import merge_attention, rms_norm, rope, top_k_routing
from ktiree.runtime.sparse import Sparse

__all__ = [
    "MLP",
    "KVCache",
    "Linear",
    "MoE",
    "Sparse",
    "combine",
    "dispatch",
    "expert_ffn",
    "merge_attention",
    "rms_norm",
    "rope",
    "top_k_routing",
]
