"""A tiny model whose template shows tools and reasoning, and that can be made to say a given text."""

import shutil

from ktiree.ops.sampling import Sampler

TEMPLATE = (
    "{% for tool in tools or [] %}{{ tool.function.name }};{% endfor %}"
    "{% for m in messages %}{{ m.role }}:"
    "{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}"
    "{{ m.content }}"
    "{% for call in m.tool_calls or [] %}<tool_call>{{ call.function | tojson }}{% endfor %};{% endfor %}"
    "{% if add_generation_prompt %}assistant:{{ '<think>' if enable_thinking else '<think></think>' }}{% endif %}"
)
CALL = '<tool_call>\n{"name": "get_weather", "arguments": {"city": "Köln"}}\n</tool_call>'
REPLY = f"Ask für it.</think>\n\nOne moment.\n{CALL}\n{CALL}"


def with_template(source, folder):
    shutil.copytree(source, folder, dirs_exist_ok=True)
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    return folder


def script(monkeypatch, model, text):
    """Every reply is then this text."""
    tokens = [*model.tokenize(text), min(model._parts.text.end_tokens)]
    monkeypatch.setattr(Sampler, "__call__", lambda sampler, logits: sampler.record(tokens[sampler._seen]))
