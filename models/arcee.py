"""Arcee's AFM: Llama with no gate in its MLP."""

from ktiree.checkpoints.family import Family
from ktiree.checkpoints.fields import Positive
from ktiree.tables.activations import Activation, name_in_config, named_activation

from . import llama


class Config(llama.Config):
    hidden_act: str = "relu2"
    rms_norm_eps: Positive = 1e-5

    @property
    def activation(self) -> Activation:
        return named_activation(name_in_config("hidden_act", self.hidden_act), gated=False)


FAMILY = Family(["arcee"], Config, llama.spec)
