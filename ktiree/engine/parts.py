"""The components behind a `Model`, for use within ktiree."""

from dataclasses import dataclass
from pathlib import Path

from ktiree.engine.chat_reader import ChatReader
from ktiree.engine.loop import Engine
from ktiree.engine.prompts import Prompts
from ktiree.engine.runner import ModelRunner
from ktiree.text.codec import TextCodec


@dataclass(frozen=True, eq=False)
class ModelParts:
    engine: Engine
    text: TextCodec
    chats: ChatReader
    prompts: Prompts
    weights_file: Path | None  # None if the weights were packed into memory.

    @property
    def runner(self) -> ModelRunner:
        return self.engine.runner
