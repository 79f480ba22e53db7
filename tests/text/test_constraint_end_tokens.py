"""A reply that follows a grammar may end with any of the model's end tokens, with every version of llguidance."""

import numpy as np
import pytest
import tokenizers

from ktiree.text.constraint import GrammarCompiler
from ktiree.text.tokenizer import Tokenizer

ENDS = {256, 287}  # The second is the sign bit of its word in the mask.


@pytest.mark.parametrize("end", sorted(ENDS))
def test_every_end_token_is_allowed_once_the_reply_is_valid(end):
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    backend = tokenizers.Tokenizer(tokenizers.models.BPE({each: id for id, each in enumerate(alphabet)}, []))
    backend.decoder = tokenizers.decoders.ByteLevel()
    backend.add_special_tokens([f"<special {index}>" for index in range(32)])
    constraint = GrammarCompiler(Tokenizer(backend), 288, ENDS).compile("start: /[0-9]+/")

    def allowed_special_tokens():
        constraint.fill_mask(mask := np.zeros(9, np.int32))
        return {id for id in np.flatnonzero(np.unpackbits(mask.view(np.uint8), bitorder="little")) if id >= 256}

    assert not allowed_special_tokens()
    constraint.advance(alphabet.index("7"))
    assert allowed_special_tokens() == ENDS
    constraint.advance(end)
    assert constraint.is_complete
