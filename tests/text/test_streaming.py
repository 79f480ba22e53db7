"""The pieces of a reply, joined, are the decoding of its tokens, as the `tokenizers` library gives it all at once."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers

from ktiree.text import tokenizer as ours
from ktiree.text.byte_pairs import spelled
from ktiree.text.streaming import StreamingDecoder

REPLACEMENT = "\N{REPLACEMENT CHARACTER}"
CHARACTERS = f"ab .\né日🙂{REPLACEMENT}"
BYTES = sorted(set(CHARACTERS.encode()))


def numbered(pieces):
    return {piece: id for id, piece in enumerate(dict.fromkeys(pieces))}


def byte_level():
    straddling = [b" a", "é".encode()[1:] + b"a", b"b" + "日".encode()[:2], "🙂".encode()[2:] + "日".encode()[:1]]
    tokenizer = Tokenizer(models.BPE(numbered(map(spelled, [bytes([byte]) for byte in BYTES] + straddling)), []))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    return tokenizer


def byte_fallback():
    pieces = numbered([*(f"<0x{byte:02X}>" for byte in BYTES), "▁", "▁▁", "▁a", "a", "b", "."])
    tokenizer = Tokenizer(models.BPE(pieces, [], byte_fallback=True))
    tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1)]
    tokenizer.decoder = decoders.Sequence(steps)
    return tokenizer


def metaspace():
    tokenizer = Tokenizer(models.Unigram([(piece, -1.0) for piece in ["▁", "▁a", "▁ab", *CHARACTERS]]))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
    return tokenizer


def word_pieces():
    tokenizer = Tokenizer(models.WordPiece(numbered(["[UNK]", "a", "b", ".", "##a", "##b", "n't"]), unk_token="[UNK]"))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.Whitespace(), decoders.WordPiece()
    return tokenizer


KINDS = {make.__name__: make() for make in (byte_level, byte_fallback, metaspace, word_pieces)}
for each in KINDS.values():
    each.add_special_tokens(["<think>"])


def decoding(tokenizer, prompt, reply):
    if tokenizer is KINDS["byte_fallback"] and prompt:  # Stray bytes would spoil the prompt's last ones too.
        prompt = [*prompt, tokenizer.token_to_id("a")]
    before, whole = (tokenizer.decode(tokens, skip_special_tokens=False) for tokens in (prompt, prompt + reply))
    assert whole.startswith(before)
    return whole[len(before) :]


@pytest.mark.parametrize("kind", KINDS)
@given(
    data=st.data(), text=st.text(CHARACTERS, max_size=6), stop=st.lists(st.sampled_from(["\n", "a b", "é日", "k><t"]))
)
@settings(max_examples=300)
def test_pieces_join_to_the_decoding(kind, data, text, stop):
    tokenizer = KINDS[kind]
    any_token = st.integers(0, tokenizer.get_vocab_size()).map(lambda token: [token])  # The last is only padding.
    whole_characters = st.text(CHARACTERS, max_size=3).map(lambda text: tokenizer.encode(text).ids)
    reply = [token for run in data.draw(st.lists(any_token | whole_characters, max_size=20)) for token in run]
    prompt = tokenizer.encode(text).ids
    decoder, pieces = StreamingDecoder(ours.Tokenizer(tokenizer), prompt, stop), []
    while len(pieces) < len(reply) and not decoder.stopped_by:
        pieces.append(decoder.read(reply[len(pieces)]))
    found, whole = "".join(pieces) + decoder.finish(), decoding(tokenizer, prompt, reply[: len(pieces)])
    ends = [whole.find(each) for each in stop if each in whole]
    assert (found, bool(decoder.stopped_by)) == (whole[: min(ends, default=None)], bool(ends))


def test_a_character_comes_as_soon_as_it_is_whole():
    tokenizer = KINDS["byte_level"]
    pieces = map(StreamingDecoder(ours.Tokenizer(tokenizer), [], []).read, tokenizer.encode("é日🙂." * 3).ids)
    assert list(pieces) == ["", "é", "", "", "日", "", "", "", "🙂", "."] * 3


def test_a_stop_string_of_fallback_bytes_ends_the_reply_at_once():
    tokenizer = KINDS["byte_fallback"]
    decoder = StreamingDecoder(ours.Tokenizer(tokenizer), [], ["\n"])
    assert ("".join(map(decoder.read, tokenizer.encode("aé\n").ids)), decoder.stopped_by) == ("aé", "\n")
