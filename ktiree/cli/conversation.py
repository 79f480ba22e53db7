"""`ktiree run` with no prompt: a conversation in a terminal."""

import sys
from collections.abc import Callable, Iterator
from typing import Any

from ktiree.errors import ArgumentError
from ktiree.utils.progress import note

Messages = list[dict[str, Any]]

_HELP = """\
Enter       sends the message. Pasted text stays in it, with all its lines.
Alt-Enter   starts a new line.
Ctrl-C      stops a reply.
Ctrl-D      ends the conversation.
/reset      forgets the conversation, and keeps the system message.
/help       shows this."""


def converse(beginning: Messages, answer: Callable[[Messages], str]) -> None:
    """Runs a chat in the terminal. `answer` prints the reply to a list of messages, and returns it."""
    messages = beginning
    for text in _typed_messages():
        if text.strip() == "/help":
            note(_HELP)
        elif text.strip() == "/reset":
            messages = beginning
            note("[the conversation is forgotten]")
        else:
            turn = [*messages, {"role": "user", "content": text}]
            try:
                messages = [*turn, {"role": "assistant", "content": answer(turn)}]
            except KeyboardInterrupt:
                note("\n[stopped; this turn is forgotten]")
            except ArgumentError as error:
                note(f"error: {error}")


def _typed_messages() -> Iterator[str]:
    from prompt_toolkit import PromptSession
    from prompt_toolkit.key_binding import KeyBindings
    from prompt_toolkit.output import create_output

    keys = KeyBindings()
    keys.add("escape", "enter")(lambda event: event.current_buffer.newline(copy_margin=False))
    output = create_output(sys.stdout if sys.stdout.isatty() else sys.stderr)
    session = PromptSession[str]("> ", key_bindings=keys, output=output)
    # The hint waits for the event loop, since Ctrl-C during its start-up would print a traceback.
    hint = "Ctrl-C stops a reply, Ctrl-D ends the conversation, and /help tells more."
    session.app.pre_run_callables.append(lambda: note(hint))
    while True:
        try:
            text = session.prompt()
        except EOFError:
            return
        if text.strip():
            yield text
