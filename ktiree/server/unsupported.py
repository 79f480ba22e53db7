"""The request fields of OpenAI, vLLM and llama-server that would change the reply, and that ktiree does not support."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from ktiree.server.refusals import ApiError


class Unsupported(NamedTuple):
    """A field is refused unless it is null or has one of the `neutral` values, which clients send by default."""

    remedy: str
    neutral: tuple[Any, ...] = (False, "", [], {})


_OTHER_SAMPLER = "sample with temperature, top_k, top_p and min_p"
_USE_LOGPROBS = "ask for logprobs"
_LEAVE_OUT = "leave it out"

IN_EVERY_API = {
    # llama-server's
    **dict.fromkeys(["mirostat", "dynatemp_range", "xtc_probability", "samplers"], Unsupported(_OTHER_SAMPLER)),
    **dict.fromkeys(["typical_p", "tfs_z"], Unsupported(_OTHER_SAMPLER, (1,))),
    **dict.fromkeys(["top_n_sigma", "adaptive_target"], Unsupported(_OTHER_SAMPLER, (-1, 0))),
    "min_keep": Unsupported(_OTHER_SAMPLER, (0, 1)),
    "dry_multiplier": Unsupported("use repetition_penalty"),
    **dict.fromkeys(["n_probs", "post_sampling_probs", "return_tokens"], Unsupported(_USE_LOGPROBS)),
    **dict.fromkeys(["grammar_lazy", "grammar_triggers"], Unsupported("a grammar holds from the reply's start")),
    "t_max_predict_ms": Unsupported("limit the reply with max_tokens", (-1, 0)),
    **dict.fromkeys(["n_indent", "response_fields"], Unsupported(_LEAVE_OUT)),
    "reasoning_format": Unsupported("reasoning is always apart from the text", ("auto", "deepseek")),
    "lora": Unsupported("merge the adapter into the model"),
    # vLLM's
    "use_beam_search": Unsupported("ask for n choices with logprobs"),
    "best_of": Unsupported("ask for n choices with logprobs", (1,)),
    "skip_special_tokens": Unsupported("a reply keeps the special tokens that are not parsed out of it"),
    "include_reasoning": Unsupported("ignore the reasoning, which is apart from the text", (True,)),
    "truncate_prompt_tokens": Unsupported("shorten the prompt", ()),
    "bad_words": Unsupported("ban their tokens with logit_bias"),
    "prompt_logprobs": Unsupported("ask /v1/completions for echo and logprobs", ()),
    **dict.fromkeys(
        ["logprob_token_ids", "return_token_ids", "return_tokens_as_token_ids", "return_token_offsets"],
        Unsupported(f"{_USE_LOGPROBS}, or use /tokenize"),
    ),
    "prompt_embeds": Unsupported("send text or token ids"),
    "chat_template": Unsupported("the template is the server's"),
    "documents": Unsupported("put them in a message, or in chat_template_kwargs"),
    "previous_input_messages": Unsupported("send them as input"),
    **dict.fromkeys(["structural_tag", "guided_whitespace_pattern"], Unsupported("use a grammar")),
    **dict.fromkeys(
        ["logits_processors", "vllm_xargs", "repetition_detection", "watermarking", "kv_transfer_params"],
        Unsupported(_LEAVE_OUT),
    ),
    "reasoning_budget_message": Unsupported("the reasoning ends without a message"),
}
# Refused by the APIs that give only one reply.
SEVERAL_CHOICES = dict.fromkeys(["n", "n_cmpl"], Unsupported("send a request for each reply", (1,)))
# Refused by the APIs that take messages.
RAW_PROMPT = {
    "echo": Unsupported("only /v1/completions echoes its prompt"),
    "add_special_tokens": Unsupported("the chat template adds them"),
}


def refuse_unsupported(fields: Mapping[str, Any], unsupported: Mapping[str, Unsupported]) -> None:
    for name, value in fields.items():
        if name in unsupported and value is not None and value not in unsupported[name].neutral:
            raise ApiError(400, f"{name} is not supported; {unsupported[name].remedy}", parameter=name)
