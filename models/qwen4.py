"""Dense Qwen4: the gated residual streams and the indexer of Qwen4's MoE, with a plain MLP and no n-grams."""

from ktiree.checkpoints.family import Family, Mtp
from ktiree.checkpoints.fields import Size
from ktiree.modeling.layers import MtpProjection
from ktiree.modeling.spec import DraftHead, ModelSpec

from . import qwen3_5, qwen4_exp


class Config(qwen4_exp.StreamsConfig):
    indexer_n_heads: Size = 16


def spec(c: Config) -> ModelSpec:
    return c.model((c.layer(qwen4_exp.mixer(c, layer), c.mlp()) for layer in c.layer_indices), connection=c.connection)


def draft_head(c: Config) -> DraftHead:
    projection = MtpProjection(norm=c.norm, shares_norm=False)
    return c.mtp_head(qwen3_5.attention(c, c.indexer), c.mlp(), connection=c.connection, projection=projection)


MTP = Mtp(draft_head, qwen4_exp.MTP_NAMES, "mtp.layers.")
FAMILY = Family(["qwen4", "qwen4_text"], Config, spec, qwen4_exp.TENSORS, mtp=MTP)
