"""The operators. `MoE`, `MLP`, `Linear` and `KVCache` are also exported by `ktiree` itself."""

from ktiree.ops.kv_cache import KVCache
from ktiree.ops.matmul import MLP, Linear, MoE
from ktiree.ops.rows import rms_norm, rope, top_k_routing

__all__ = ["MLP", "KVCache", "Linear", "MoE", "rms_norm", "rope", "top_k_routing"]
