"""The kinds of block. Each file holds one kind's description, checks, weights, state and forward pass."""

from ktiree.modeling.layers.attention import Attention
from ktiree.modeling.layers.base import Op, ResidualConnection
from ktiree.modeling.layers.compressed_attention import CompressedAttention, SharedCompressedAttention
from ktiree.modeling.layers.cross_attention import CrossAttention
from ktiree.modeling.layers.delta_net import GatedDeltaNet, KimiDeltaAttention
from ktiree.modeling.layers.draft_projection import AssistantProjection, DraftProjection, MtpProjection
from ktiree.modeling.layers.hyper_connections import DelayedHyperConnections, GatedHyperConnections, HyperConnections
from ktiree.modeling.layers.indexer import BlockIndexer, Indexer
from ktiree.modeling.layers.latent_attention import LatentAttention
from ktiree.modeling.layers.mamba import Mamba2
from ktiree.modeling.layers.mixer import Mixer
from ktiree.modeling.layers.mlp import MLP
from ktiree.modeling.layers.moe import LatentMoE, MoE, ParallelMoE
from ktiree.modeling.layers.ngram_embedding import Engram, NgramEmbedding
from ktiree.modeling.layers.router import HashRouter, SigmoidRouter, SoftmaxRouter
from ktiree.modeling.layers.short_conv import ShortConv
from ktiree.modeling.operators import RMSNorm
from ktiree.modeling.rope import Rope

__all__ = [
    "MLP",
    "AssistantProjection",
    "Attention",
    "BlockIndexer",
    "CompressedAttention",
    "CrossAttention",
    "DelayedHyperConnections",
    "DraftProjection",
    "Engram",
    "GatedDeltaNet",
    "GatedHyperConnections",
    "HashRouter",
    "HyperConnections",
    "Indexer",
    "KimiDeltaAttention",
    "LatentAttention",
    "LatentMoE",
    "Mamba2",
    "Mixer",
    "MoE",
    "MtpProjection",
    "NgramEmbedding",
    "Op",
    "ParallelMoE",
    "RMSNorm",
    "ResidualConnection",
    "Rope",
    "SharedCompressedAttention",
    "ShortConv",
    "SigmoidRouter",
    "SoftmaxRouter",
]
