"""Small random draft heads, saved under their published names, and their logits by transformers' own layers.

A head's layer, and its final norm or mixer, are those of a model of its family that has only one layer.
"""

import json
import types

import numpy as np
import published
import safetensors.torch
import tiny_configs
import tiny_models
import torch
import transformers
from near_ties import closest_reference
from reference import assert_rows_close

from ktiree.engine.generation import Job

_LAYER_TYPES = {"qwen4": "indexed_attention", "qwen4_exp": "indexed_attention", "deepseek_v4": "sliding_attention"}
_LAYER_TYPES["step3p5"] = "sliding_attention"
_MLP_TYPES = {"deepseek_v4": "moe", "step3p5": "dense", "mimo_v2_flash": "dense"}
_AS_DEEPSEEK = {"enorm": "enorm", "hnorm": "hnorm", "eh_proj": "eh_proj", "norm": "shared_head.norm"}
_AS_QWEN = {"enorm": "pre_fc_norm_embedding", "hnorm": "pre_fc_norm_hidden", "eh_proj": "fc"}
_AS_QWEN |= {"e_proj": "fc_embedding", "h_proj": "fc_hidden"}
_FINAL = {"norm": "final_layernorm"}
# What comes before the names of the head's layer, and before those of its other tensors, and what those are called.
_PUBLISHED = {
    "deepseek_v4": ("mtp.0.", "mtp.0.", {}),
    "hy_v3": ("model.layers.2.", "model.layers.2.", _FINAL),
    "step3p5": ("model.layers.3.", "model.layers.3.", {"norm": "transformer.shared_head.norm"}),
    "mimo_v2_flash": ("model.mtp.layers.0.", "model.mtp.layers.0.", _FINAL),
    "nemotron_h": ("mtp.layers.0.", "mtp.layers.0.", {}),
}
QWEN = ["qwen3_5", "qwen3_5_moe", "qwen3_next", "qwen4", "qwen4_exp"]
_PUBLISHED |= dict.fromkeys(QWEN, ("mtp.layers.0.", "mtp.", _AS_QWEN))
FAMILIES = [
    "deepseek_v3",
    "deepseek_v32",
    "deepseek_v4",
    "glm4_moe",
    "glm4_moe_lite",
    "glm_moe_dsa",
    "glm5_next",
    "hy_v3",
    "step3p5",
    "mimo_v2_flash",
    "nemotron_h",
    *QWEN,  # Converting Qwen4 changes the names that llama.cpp's converter knows for the others.
]
WITH_STREAMS = ("qwen4", "qwen4_exp", "deepseek_v4")
BEFORE_THE_NORM = (*WITH_STREAMS, "step3p5", "mimo_v2_flash")  # Their heads read the last layer's output.


class Mtp(torch.nn.Module):
    def __init__(self, family, config, seed=1):
        super().__init__()
        self.family, text = family, config.get_text_config()
        self.body = tiny_models.random_model(_with_one_layer(family, config), seed)
        size, self.eps = text.hidden_size, getattr(text, "rms_norm_eps", None) or text.layer_norm_epsilon
        self.offset = int(family in (*QWEN, "step3p5"))  # Their norms multiply by 1 + weight.
        self.enorm = torch.nn.Parameter(torch.rand(size) + 0.5 - self.offset)
        self.hnorm = torch.nn.Parameter(torch.rand(4 if family.startswith("qwen4") else 1, size) + 0.5 - self.offset)
        self.eh_proj = torch.nn.Parameter(torch.randn(size, 2 * size) * (2 * size) ** -0.5)
        for name, parameter in self.body.named_parameters():
            if family == "glm5_next" and "_hc." in name:  # Its one stream is then a plain residual.
                parameter.data = torch.tensor([40.0, 0, 0]) if name.endswith("base") else 0 * parameter.data

    def forward(self, embeddings, hidden_states):
        """Takes [batch, tokens, ...], and returns the input of the output head, and the next hidden states."""

        def normed(x, weight):
            return torch.nn.functional.rms_norm(x, x.shape[-1:], eps=self.eps) * (weight + self.offset)

        streams = normed(hidden_states.reshape(*embeddings.shape[:2], -1, embeddings.shape[-1]), self.hnorm)
        x = torch.cat([normed(embeddings, self.enorm)[:, :, None].expand_as(streams), streams], -1) @ self.eh_proj.T
        layer = self.body.get_decoder().layers[0]
        with layer.register_forward_pre_hook(lambda _, given: (x.reshape(given[0].shape), *given[1:])):
            return hidden_states_of(self.body, self.family, torch.zeros(x.shape[:2], dtype=torch.long))

    def save_beside(self, folder):
        """Adds its tensors to a model's checkpoint."""
        self.body.save_pretrained(scratch := folder.with_name(f"{folder.name}-head"))
        config = json.loads((folder / "config.json").read_text())
        count = (text := config.get("text_config", config)).get("num_hidden_layers")
        own = {"enorm.weight": self.enorm, "hnorm.weight": self.hnorm.flatten()}
        if self.family in WITH_STREAMS:
            own |= dict(zip(["e_proj.weight", "h_proj.weight"], self.eh_proj.chunk(2, dim=1), strict=True))
        else:
            own["eh_proj.weight"] = self.eh_proj
        if self.family == "step3p5":
            own["transformer.shared_head.output.weight"] = self.body.lm_head.weight
        layer, last = {}, {}
        for name, tensor in safetensors.torch.load_file(scratch / "model.safetensors").items():
            if "visual" in name or "vision" in name:
                continue
            if self.family == "mimo_v2_flash":
                name = name.replace("post_attention_layernorm", "pre_mlp_layernorm")
            before, is_in_layer, after = name.partition("layers.0.")
            if is_in_layer and not (self.family == "glm5_next" and "hc_" in after.replace("hc.", "hc_")):
                layer[after], prefix = tensor, before
            elif "layers.1." in name:  # Nemotron's second block.
                last["mtp.layers.1." + name.partition("layers.1.")[2]] = tensor
            elif name.endswith("norm_f.weight"):
                last["mtp.layers.1.final_layernorm.weight"] = tensor
            elif not is_in_layer and ("norm" in name or "hc_" in name or "hyper_" in name):
                own[name.split("model.")[-1].replace("hc_head.hc_", "hc_head_")] = tensor
        layer_stem, stem, names = _PUBLISHED.get(self.family) or (*[f"{prefix}layers.{count}."] * 2, _AS_DEEPSEEK)
        tensors = {layer_stem + name: tensor for name, tensor in layer.items()} | last
        for name, tensor in own.items():
            first, dot, rest = name.partition(".")
            tensors[stem + names.get(first, first) + dot + rest] = tensor.detach()
        published.edit_tensors(folder / "model.safetensors", lambda saved: saved.update(tensors))
        text["mtp_num_hidden_layers" if self.family in QWEN else "num_nextn_predict_layers"] = 1
        (folder / "config.json").write_text(json.dumps(config))
        return self


def _with_one_layer(family, config):
    values = config.to_dict()
    text = values.get("text_config", values)
    lists = {
        "layer_types": _LAYER_TYPES.get(family)
        or next((each for each in text.get("layer_types") or [] if "linear" not in each), None),
        "mlp_layer_types": _MLP_TYPES.get(family, "sparse"),
        "indexer_types": "full",
    }
    text |= {key: [kind] for key, kind in lists.items() if text.get(key)}
    changes = {"num_hidden_layers": 1, "first_k_dense_replace": 0, "ple_layer_ids": [], "compress_ratios": [0]}
    changes |= {"swiglu_limits": [0], "swiglu_limits_shared": [0], "per_layer_config": None}
    changes["layers_block_type"] = ["full_attention", "moe"]
    text |= {key: value for key, value in changes.items() if key in text}
    if family == "step3p5":
        text["num_attention_heads"] = 6  # As in its sliding layers.
    if family == "glm5_next":
        text |= {"hc_mult": 1, "hc_eps": 1e-9}
    return config.from_dict(values)


def hidden_states_of(model, family, tokens):
    """Returns what a model's output head reads, and what its draft head does."""
    decoder, outputs = model.get_decoder(), []
    with decoder.layers[-1].register_forward_hook(lambda _, given, result: outputs.append(result)):
        final = decoder(input_ids=tokens, use_cache=False).last_hidden_state
    return final, outputs[0].flatten(2) if family in BEFORE_THE_NORM else final


def save(family, folder, changes=None):
    """Saves a tiny model with a head, and returns the head."""
    tiny_models.save(family, folder, changes=changes)
    return Mtp(family, tiny_models.changed_config(family, changes)).save_beside(folder)


def mtp_reference(folder, head, last_token, guesses):
    """Returns a stand-in for a model, whose logits at p are the head's for the token after p + 1.

    Its last `guesses` tokens follow the head's own hidden states, and not the model's.
    """
    model = tiny_models.reference_model(folder)

    def run(tokens):
        shifted, length = torch.cat([tokens, torch.tensor([[last_token]])], 1)[:, 1:], tokens.shape[1]
        embeddings, hidden_states = (
            model.get_input_embeddings()(shifted),
            hidden_states_of(model, head.family, tokens)[1],
        )
        for place in range(length - guesses, length):
            hidden_states[:, place] = head(embeddings, hidden_states)[1][:, place - 1]
        owner = head.body if head.family == "step3p5" else model
        return types.SimpleNamespace(logits=owner.lm_head(head(embeddings, hidden_states)[0]))

    return run


def save_assistant(folder, **changes):
    """Saves an assistant for the tiny Gemma 4, and returns it."""
    text = tiny_configs.CONFIGS["gemma4"].to_dict() | {"hidden_size": 64, "num_attention_heads": 2}
    text |= {"enable_moe_block": False, "vocab_size_per_layer_input": 0}
    config = transformers.Gemma4AssistantConfig(text_config=text, backbone_hidden_size=96, **changes)
    (assistant := tiny_models.random_model(config, 1)).save_pretrained(folder)
    return assistant


def assistant_reference(folder, assistant, tokens, guesses):
    """Returns the assistant's logits after the model has computed all but the last `guesses` + 1 tokens."""
    model, count = tiny_models.reference_model(folder), len(tokens) - guesses - 1
    with torch.no_grad():
        cache = model(torch.tensor([tokens[: count - 1]]), use_cache=True).cache
        wanted = {"output_hidden_states": True, "return_shared_kv_states": True}
        outputs = model(torch.tensor([tokens[count - 1 : count]]), cache=cache, **wanted)
        hidden_state, rows = outputs.hidden_states[-1], []
        for token in tokens[count:]:
            inputs = torch.cat([model.get_input_embeddings()(torch.tensor([[token]])), hidden_state], -1)
            position = torch.tensor([[count]])
            step = assistant(inputs_embeds=inputs, position_ids=position, shared_kv_states=outputs.shared_kv_states)
            hidden_state = step.last_hidden_state
            rows.append(step.logits[0, 0].double().numpy())
    return np.stack(rows)


class _Forced(Job):
    """Decodes given tokens, and keeps the head's logits after each step."""

    def __init__(self, engine, tokens, prefilled, guesses, groups):
        super().__init__(tokens[:prefilled])
        self.engine, self.all_tokens, self.guesses, self.groups, self.rows = engine, tokens, guesses, groups, []

    def take(self, computed, rows):
        self.first_cached = getattr(self, "first_cached", self.cached)
        self.cached += len(computed)
        if not rows:
            return
        head, scheduler = self.engine.runner.draft_head, self.engine._scheduler
        self.tokens.append(self.all_tokens[self.cached])
        self.is_done = len(self.tokens) + self.guesses == len(self.all_tokens)
        chain = head.begin(scheduler.running[self], self.cached, self.tokens[-1], 0)
        # Before the end, the further guesses are wrong ones, which must leave no trace.
        for index, guess in enumerate([*(self.all_tokens[len(self.tokens) :] if self.is_done else [7]), None]):
            assert scheduler.reserve(self, head.place_of(chain), 1)
            logits, hidden_states = head.run([chain], self.groups)
            self.rows += [logits[0].copy()] if self.is_done or not index else []
            chain = chain._replace(tokens=[*chain.tokens, guess], hidden_state=hidden_states[0])


def head_logits(model, tokens, prefilled, guesses=2, groups=None):
    """Returns ktiree's rows of `mtp_reference` from position `prefilled` - 1 on, and how many tokens were cached."""
    engine, size = model._parts.engine, model._parts.runner.model.vocab_size
    job = _Forced(engine, tokens, prefilled, guesses, np.arange(-(-size // 32)) if groups is None else np.array(groups))
    engine.run(job)
    return np.stack(job.rows)[:, :size], job.first_cached


def assert_matches_reference(model, folder, head, tokens):
    """Returns the logits: for the first drafted token at every position, and for two more at the end."""
    logits, reference = head_logits(model, tokens, 1)[0], mtp_reference(folder, head, tokens[-1], 2)
    assert_rows_close(logits, closest_reference(reference, tokens[:-1], logits, tiny_models.BOUND), tiny_models.BOUND)
    return logits
