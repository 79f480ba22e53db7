"""GLM-4.7-Flash: DeepSeek-V3 with other defaults. Its GGUF files are DeepSeek's."""

from ktiree.checkpoints.family import Family
from ktiree.checkpoints.fields import Count, Flag, Positive, Size

from . import deepseek_v3


class Config(deepseek_v3.Config):
    rms_norm_eps: Positive = 1e-5
    q_lora_rank: Count | None = 768
    rope_interleave: Flag = True
    first_k_dense_replace: Count = 1
    norm_topk_prob: Flag = True
    n_group: Size = 1
    topk_group: Size = 1
    routed_scaling_factor: Positive = 1.8


FAMILY = Family(["glm4_moe_lite"], Config, deepseek_v3.spec, deepseek_v3.tensors, mtp=deepseek_v3.FAMILY.mtp)
