"""A program that was written against the latest release still finds its names, arguments and flags."""

import json

import interface
import pytest
from paths import DATA

RELEASED = json.loads((DATA / "released_interface.json").read_text())


def breaks(released, current):
    """What a caller of the `released` parameters could notice in the `current` ones."""

    def positional(parameters):
        return [name for name, kind in parameters.items() if kind.startswith("POSITIONAL")]

    problems = [f"{name} was {kind}" for name, kind in released.items() if not _accepts(current.get(name), kind)]
    problems += [
        f"{name} is new and required"
        for name, kind in current.items()
        if name not in released and "=" not in kind and not kind.startswith("VAR")
    ]
    if positional(current)[: len(positional(released))] != positional(released):
        problems.append("the order has changed")
    return problems


def _accepts(current, released):
    released = released.partition("=dict_values(")[0]  # A default that is a whole table grows with it.
    return current is not None and (current == released or current.startswith(f"{released}="))


def test_nothing_released_is_gone_or_changed():
    current = interface.describe()
    assert [name for name in RELEASED if name not in current] == []
    problems = {name: breaks(parameters, current[name] or {}) for name, parameters in RELEASED.items() if parameters}
    assert {name: found for name, found in problems.items() if found} == {}


@pytest.mark.parametrize(
    ("current", "is_broken"),
    [
        ({"a": "POSITIONAL_OR_KEYWORD=0", "b": "KEYWORD_ONLY=1", "c": "KEYWORD_ONLY=2"}, False),
        ({"a": "POSITIONAL_OR_KEYWORD"}, True),
        ({"a": "POSITIONAL_OR_KEYWORD", "b": "KEYWORD_ONLY=10"}, True),
        ({"a": "POSITIONAL_OR_KEYWORD", "b": "KEYWORD_ONLY=1", "c": "KEYWORD_ONLY"}, True),
        ({"c": "POSITIONAL_OR_KEYWORD=2", "a": "POSITIONAL_OR_KEYWORD=0", "b": "KEYWORD_ONLY=1"}, True),
    ],
)
def test_what_counts_as_a_break(current, is_broken):
    assert bool(breaks({"a": "POSITIONAL_OR_KEYWORD", "b": "KEYWORD_ONLY=1"}, current)) == is_broken
