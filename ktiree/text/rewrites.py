"""Rewrites of a chat's messages, for templates that would drop or refuse them as they are.

Each function returns a new list that keeps all of the text. A rewrite depends only on a message and its neighbours,
so a growing conversation keeps its rendered prefix, and still hits the prefix cache.
"""

import itertools
import json
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

Message = Mapping[str, Any]
Messages = Sequence[Message]

INSTRUCTION_ROLES = ("system", "developer")
REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")
_INPUT_ROLES = ("user", "tool")


def joined_text(content: Any) -> str:
    """Returns a message's content as one string, whether it is one already or a list of text parts."""
    return content if isinstance(content, str) else "\n".join(part["text"] for part in content)


def text_of(message: Message) -> str:
    return joined_text(message.get("content") or "")


def developer_as_system(messages: Messages) -> Messages:
    return [{**message, "role": "system"} if message["role"] == "developer" else message for message in messages]


def join_leading_instructions(messages: Messages) -> Messages:
    """Joins the system and developer messages at the start of a chat into one."""
    if (count := _count_leading_instructions(messages)) < 2:
        return messages
    return [{"role": messages[0]["role"], "content": _paragraphs(*map(text_of, messages[:count]))}, *messages[count:]]


def leading_instructions_as_user(messages: Messages) -> Messages:
    """Makes user messages of the system and developer messages at the start of a chat."""
    count = _count_leading_instructions(messages)
    return [*({**message, "role": "user"} for message in messages[:count]), *messages[count:]]


def leading_instructions_as_user_in_a_tool_loop(messages: Messages) -> Messages:
    """Makes user messages of leading instructions, for templates that show them only in a final user message."""
    return messages if messages[-1]["role"] == "user" else leading_instructions_as_user(messages)


def fold_later_instructions(messages: Messages) -> Messages:
    """Folds each system or developer message in mid-chat into a neighbouring user message or tool result.

    A user message of its own is the last resort, since many templates would then drop the reasoning before it.
    """
    count = _count_leading_instructions(messages)
    folded, waiting = list(messages[:count]), ""
    for message in messages[count:]:
        if message["role"] in INSTRUCTION_ROLES:
            note = text_of(message) and f"[{message['role']} message]\n{text_of(message)}"
            if folded[-1]["role"] in _INPUT_ROLES:
                folded[-1] = _with_text(folded[-1], after=note)
            else:
                waiting = _paragraphs(waiting, note)
            continue
        if message["role"] in _INPUT_ROLES:
            message = _with_text(message, before=waiting)
        elif waiting:
            folded.append({"role": "user", "content": waiting})
        folded.append(message)
        waiting = ""
    return [*folded, {"role": "user", "content": waiting}] if waiting else folded


def orphan_results_as_user(messages: Messages) -> Messages:
    """Makes user messages of the tool results that follow no call."""
    rewritten: list[Message] = []
    for message, results in _with_results(messages):
        if message["role"] == "tool":
            message = {"role": "user", "content": f"[tool result]\n{text_of(message)}"}
        rewritten += [message, *results]
    return rewritten


def calls_as_text(messages: Messages) -> Messages:
    """Writes each call as JSON in its message's content."""
    rewritten: list[Message] = []
    for message in messages:
        if calls := message.get("tool_calls"):
            spelled = (json.dumps(call.get("function", call), ensure_ascii=False) for call in calls)
            message = _with_text(_without(message, "tool_calls"), after="\n".join(spelled))
        rewritten.append(message)
    return rewritten


def one_call_per_message(messages: Messages) -> Messages:
    """Gives each call a message of its own, which is followed by that call's result."""
    rewritten: list[Message] = []
    for message, results in _with_results(messages):
        calls = message.get("tool_calls") or ()
        if len(calls) < 2:
            rewritten += [message, *results]
            continue
        # A result without a known id answers the call in its own position.
        numbers = {call.get("id"): number for number, call in enumerate(calls) if call.get("id")}
        answered = [numbers.get(each.get("tool_call_id"), min(at, len(calls) - 1)) for at, each in enumerate(results)]
        for number, call in enumerate(calls):
            rewritten.append({**(message if number == 0 else {"role": message["role"]}), "tool_calls": [call]})
            rewritten += [result for result, own in zip(results, answered, strict=True) if own == number]
    return rewritten


def text_before_calls(messages: Messages) -> Messages:
    """Moves the text beside a message's calls into a message of its own."""
    rewritten: list[Message] = []
    for message in messages:
        if message.get("tool_calls") and text_of(message):
            rewritten.append({"role": message["role"], "content": message["content"]})
            message = _without(message, "content")
        rewritten.append(message)
    return rewritten


def text_before_calls_of_answered_turns(messages: Messages) -> Messages:
    """Moves the text beside calls into its own message, but only before the assistant's last message without calls."""
    answers = [at for at, each in enumerate(messages) if each["role"] == "assistant" and not each.get("tool_calls")]
    end = answers[-1] if answers else 0
    return [*text_before_calls(messages[:end]), *messages[end:]]


def text_of_calls_into_results(messages: Messages) -> Messages:
    """Moves the text beside a message's calls into its first result."""
    rewritten: list[Message] = []
    for message, results in _with_results(messages):
        if results and (text := text_of(message)):
            message = _without(message, "content")
            results[0] = _with_text(results[0], before=f"[assistant message]\n{text}\n\n[tool result]")
        rewritten += [message, *results]
    return rewritten


def join_equal_roles(messages: Messages) -> Messages:
    """Joins consecutive messages of the user, or of the assistant, for templates in which the two must alternate."""
    joined: list[Message] = []
    for message in messages:
        last = joined[-1] if joined else {}
        if last.get("role") == message["role"] and message["role"] != "tool" and not last.get("tool_calls"):
            joined[-1] = _with_text({**last, **message, "content": message.get("content", "")}, before=text_of(last))
        else:
            joined.append(message)
    return joined


def begin_with_user(messages: Messages) -> Messages:
    """Puts an empty user message before an assistant who speaks first."""
    count = _count_leading_instructions(messages)
    if count == len(messages) or messages[count]["role"] != "assistant":
        return messages
    return [*messages[:count], {"role": "user", "content": ""}, *messages[count:]]


def link_calls(messages: Messages, id_format: str | None) -> Messages:
    """Gives each result the name of its tool and, with an `id_format`, each call an id of that form."""
    rewritten: list[Message] = []
    numbers = itertools.count()
    for message, results in _with_results(messages):
        given = message.get("tool_calls") or []
        by_old_id = {}
        calls = []
        for call in given:
            name = call.get("function", call).get("name")
            calls.append({**call, "id": id_format.format(name=name, index=next(numbers))} if id_format else call)
            by_old_id[call.get("id")] = {"tool_call_id": calls[-1].get("id"), "name": name}
        rewritten.append({**message, "tool_calls": calls} if calls else message)
        rewritten += [{**result, **by_old_id.get(result.get("tool_call_id"), {})} for result in results]
    return rewritten


def _with_results(messages: Messages) -> Iterator[tuple[Message, list[Message]]]:
    """Yields each message with the tool results that directly follow its calls, skipping those results afterwards."""
    at = 0
    while at < len(messages):
        end = at + 1
        while messages[at].get("tool_calls") and end < len(messages) and messages[end]["role"] == "tool":
            end += 1
        yield messages[at], list(messages[at + 1 : end])
        at = end


def _count_leading_instructions(messages: Messages) -> int:
    return next((at for at, each in enumerate(messages) if each["role"] not in INSTRUCTION_ROLES), len(messages))


def _with_text(message: Message, *, before: str = "", after: str = "") -> Message:
    return {**message, "content": _paragraphs(before, text_of(message), after)} if before or after else message


def _without(message: Message, key: str) -> Message:
    return {name: value for name, value in message.items() if name != key}


def _paragraphs(*texts: str) -> str:
    return "\n\n".join(filter(None, texts))
