"""IBM Granite MoE: Granite with a softmax over the chosen experts."""

from ktiree.checkpoints.family import Family, Gguf
from ktiree.checkpoints.fields import ExpertCount, Size
from ktiree.checkpoints.gguf.metadata import Metadata
from ktiree.modeling.layers import MoE, SoftmaxRouter
from ktiree.modeling.loader import TensorMap
from ktiree.modeling.spec import ModelSpec

from . import granite, llama


class Config(granite.Config):
    num_local_experts: ExpertCount = 8
    num_experts_per_tok: Size = 2


def experts(c: Config) -> MoE:
    router = SoftmaxRouter(num_experts=c.num_local_experts, top_k=c.num_experts_per_tok, renormalize=True)
    return MoE(router=router, expert=c.mlp())


def spec(c: Config) -> ModelSpec:
    return granite.spec(c, experts(c))


def config_from_gguf(m: Metadata) -> Config:
    return m.config(Config, **granite.gguf_values(m))


TENSORS = TensorMap({"router": [".block_sparse_moe.router.layer", ".block_sparse_moe.router"]})
GGUF = Gguf("granitemoe", config_from_gguf, llama.GGUF_TENSORS, pre_tokenizers=granite.PRE_TOKENIZERS)
FAMILY = Family(["granitemoe"], Config, spec, TENSORS, GGUF)
