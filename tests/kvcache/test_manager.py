"""The manager of blocks and the prefix cache, with no pages behind them."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

import ktiree
from ktiree.kvcache.block_tables import blocks_for
from ktiree.kvcache.manager import CacheManager
from ktiree.kvcache.prefixes import PrefixCache


class Group:
    window = 0

    def __init__(self, capacity):
        self.capacity = capacity

    def place_block(self, block):
        pass

    def copy_block(self, old, new):
        assert old != new


ACTIONS = st.sampled_from(["write", "write", "truncate", "fork", "drop"])


@given(st.lists(st.tuples(ACTIONS, st.integers(0, 9), st.integers(1, 200))))
def test_no_block_is_leaked_or_written_while_shared(steps):
    manager = CacheManager([Group(8), Group(11)])
    lengths = {manager.allocate(): 0}
    for action, which, amount in steps:
        sequence = list(lengths)[which % len(lengths)]
        length = lengths[sequence]
        if action == "fork":
            lengths[manager.fork(sequence, length)] = length
        elif action == "drop":
            del lengths[sequence]
            lengths[sequence := manager.allocate()] = 0
        elif action == "truncate":
            lengths[sequence] = min(length, amount - 1)
            manager.truncate(sequence, lengths[sequence])
        elif manager.has_room(sequence, length, length + amount):
            manager.make_writable(sequence, length, length + amount)
            lengths[sequence] += amount
            for group, table in enumerate(sequence.tables):
                others = {block for other in lengths if other is not sequence for block in other.tables[group]}
                assert not others & set(table[length // 64 :])
        else:
            with pytest.raises(ktiree.CacheFullError):
                manager.make_writable(sequence, length, length + amount)
        for table in sequence.tables:
            assert len(set(table)) == len(table) == blocks_for(lengths[sequence])
        held = {block for each in lengths for block in each.tables[0]}
        assert held <= set(range(8))
        assert manager.free_tokens == 64 * (8 - len(held))


TEXTS = st.lists(st.tuples(st.integers(0, 1), st.integers(1, 90)), min_size=1, max_size=4).map(
    lambda runs: [token for token, count in runs for _ in range(count)]
)


@given(st.lists(TEXTS, min_size=1, max_size=12), st.integers(0, 6), TEXTS)
def test_the_longest_match_is_that_of_a_search_through_all(texts, evictions, prompt):
    def common(tokens):
        return next((at for at, (a, b) in enumerate(zip(tokens, prompt, strict=False)) if a != b), None) or (
            min(len(tokens), len(prompt)) * (tokens[0] == prompt[0])
        )

    prefixes = PrefixCache(manager := CacheManager([Group(100)]))
    for text in texts:
        manager.make_writable(allocation := manager.allocate(), 0, len(text))
        prefixes.add(text, allocation)
    assert prefixes.longest_match(prompt)[1] == max(map(common, texts))
    for _ in range(evictions):
        if prefixes:
            prefixes.evict_block()
    found = prefixes.longest_match(prompt)
    assert (found and found[1]) == max((common(each.tokens) for each in prefixes), default=None)
    assert manager.free_tokens == 64 * (100 - sum(blocks_for(len(each.tokens)) for each in prefixes))
