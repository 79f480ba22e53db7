"""Small random models, saved by transformers, with a byte-level tokenizer."""

import json
import shutil

import numpy as np
import published
import torch
import transformers
from near_ties import closest_reference
from reference import assert_rows_close, assert_same_bits
from tiny_configs import CONFIGS
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from ktiree.engine.generation import Generation

TOKENS = np.random.default_rng(0).integers(0, 259, 530).tolist()
BOUND = 3e-3  # For a row of logits, relative to its length. The cache is f16.
CHAT_TEMPLATE = (
    "{% for message in messages %}"
    "{% if message.role == 'ghost' %}{{ raise_exception('no ghosts') }}{% endif %}"
    "[{{ message.role }}]{% generation %}{{ message.content }}{% endgeneration %}{{ eos_token }}"
    "{% endfor %}[assistant]"
)


def as_deepseek_publishes_v4(folder, into):
    """With its own names and keys, and experts in MXFP4. Those of the model in `folder` get the same values."""
    floats, tensors = published.load(folder / "model.safetensors"), {}
    names = {"model.": "", "embed_tokens": "embed", "hc_head.hc_": "hc_head_", "attn.norm": "attn.kv_norm"}
    for name, tensor in floats.items():
        for ours, theirs in names.items():
            name = name.replace(ours, theirs)
        if ".experts." in name:
            parts, tensor[...] = published.mxfp4(*tensor.shape, len(tensors))
            tensors |= {name.removesuffix("weight") + part: values for part, values in parts.items()}
        else:
            tensors[name] = tensor
    published.save(floats, folder / "model.safetensors")
    published.save(tensors, shutil.copytree(folder, into) / "model.safetensors")
    config = json.loads((into / "config.json").read_text())
    for key in ("rope_parameters", "layer_types", "mlp_layer_types", "compress_rates", "partial_rotary_factor"):
        del config[key]
    scaling = {"type": "yarn", "factor": 11.0, "original_max_position_embeddings": 64}
    config |= {"compress_ratios": [0, 4, 128, 0], "num_hash_layers": 1, "rope_scaling": scaling}
    (into / "config.json").write_text(json.dumps(config))
    return into


def model_class(config):
    if "vision_config" in config.sub_configs:
        return transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING[type(config)]
    if config.model_type == "mistral4":  # transformers lists it only inside its multimodal wrapper.
        return transformers.Mistral4ForCausalLM
    return transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(config)]


def with_makers_scale(model):
    """Mistral's own format leaves YaRN's factor out of Mistral Small 4's attention scale, and transformers does not."""
    for module in model.modules():
        if type(module).__name__ == "Mistral4Attention":
            module.scaling = module.qk_head_dim**-0.5
    return model


def random_model(config, seed=0):
    """Every parameter is random, norms too, so that leaving any one out changes the logits."""
    torch.manual_seed(seed)
    model = with_makers_scale(model_class(config)._from_config(config, dtype=torch.float32))
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if name.endswith("A_log"):  # Some heads then remember for long.
                parameter.uniform_(-5, 0)
            elif name.endswith(("mixer.dt_bias", "mamba.dt_bias")):
                parameter.uniform_(-3, 0)
            elif name.endswith(("position_bias", "compress_ape")):
                parameter.normal_()
            elif name.endswith("sinks"):  # gpt-oss's biases raise all of its scores.
                parameter.uniform_(3, 5).add_(6 * (config.model_type == "gpt_oss"))
            elif name.endswith("q_norm.weight") and "gemma4" in config.model_type:  # Its scores have no other scale.
                parameter.uniform_(0.1, 0.3)
            elif name.endswith("norm.weight") and config.model_type in ("step3p7", "minimax_m3_vl"):
                parameter.uniform_(-0.5, 0.5)  # One is added, and larger scores would magnify the cache's rounding.
            elif parameter.ndim == 1:
                parameter.uniform_(0.5, 1.5)
            else:
                parameter.normal_(std=parameter.shape[-1] ** -0.5)
        for name, buffer in model.named_buffers():
            if name.endswith(("correction_bias", "expert_bias")):
                buffer.normal_(std=0.2)
            elif name.endswith("tid2eid"):
                buffer.copy_(
                    (torch.arange(len(buffer))[:, None] * 5 + torch.arange(buffer.shape[1])) % config.n_routed_experts
                )
            elif name.endswith("layer_scalar"):
                buffer.uniform_(0.5, 1.5)
    return model


def changed_config(family, changes):
    return CONFIGS[family].from_dict(CONFIGS[family].to_dict() | (changes or {}))


def save(family, folder, *, seed=0, dtype=torch.float32, changes=None, **options):
    random_model(changed_config(family, changes), seed).to(dtype).save_pretrained(folder, **options)
    return save_tokenizer(folder)


def save_tokenizer(folder, markers=(), template=CHAT_TEMPLATE):
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({character: index for index, character in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    tokenizer.add_special_tokens(["<s>", "</s>", *markers])
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {"bos_token": {"content": "<s>"}, "eos_token": "</s>", "chat_template": template}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return folder


def add_padding_token(folder):
    """llama.cpp's converter cuts Gemma's embedding to the tokenizer's size."""
    tokenizer = Tokenizer.from_file(path := str(folder / "tokenizer.json"))
    tokenizer.add_special_tokens(["<pad>"])
    tokenizer.save(path)


def reference_model(source):
    model = model_class(transformers.AutoConfig.from_pretrained(source)).from_pretrained(source, dtype=torch.float32)
    return with_makers_scale(model)


def reference_logits(source, tokens):
    with torch.no_grad():
        return reference_model(source)(torch.tensor([tokens])).logits[0].double().numpy()


def assert_matches_transformers(model, original):
    """By prefill, across a chunk's end too, and with the same bits by decode."""
    logits = model.logits(TOKENS)
    assert logits.dtype == np.float32
    assert_close_to_reference(logits, original)
    if model._parts.runner.latent_forms.fewest_tokens:
        never_expand(model)
        assert_close_to_reference(logits := model.logits(TOKENS), original)
    for start in (0, 60, 520):
        assert_same_bits(np.stack(decoded_logits(model, TOKENS[: start + 10], start)), logits[start : start + 10])


def never_expand(model):
    """Only latent attention's absorbed form has the bits of decoding."""
    model._parts.runner.latent_forms.fewest_tokens = 10**9


def assert_close_to_reference(logits, original):
    """Bounds the error of every row."""
    model = reference_model(original)
    logits = logits[: compared_tokens(model.config.get_text_config())]
    assert_rows_close(logits, closest_reference(model, TOKENS[: len(logits)], logits, BOUND), BOUND)


def compared_tokens(config):
    """V4's largest entries take 128 tokens each, and M3 chooses among blocks of 64."""
    return 400 if config.get_text_config().model_type in ("deepseek_v4", "minimax_m3_vl_text") else 130


def decoded_logits(model, tokens, prefilled):
    """ktiree's logits from position `prefilled` on, one token at a time."""
    prompt, rows = tokens[: max(prefilled, 1)], []

    def next_token(logits):
        rows.append(logits.array[0].copy())
        return [*tokens, 0][len(prompt) + len(rows) - 1]

    model._parts.engine.run(Generation(prompt, next_token, len(tokens) - len(prompt) + 1))
    return rows[bool(prefilled) :]


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))
