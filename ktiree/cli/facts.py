"""Prints named facts, as a table or as JSON."""

import json
from typing import Any

from rich.filesize import decimal

from ktiree.cli.terminal import show


def print_facts(facts: dict[str, Any], as_json: bool) -> None:
    if as_json:
        show(json.dumps(facts, indent=2))
        return
    width = max(map(len, facts)) + 2
    for name, value in facts.items():
        show(f"{name.replace('_', ' '):<{width}}" + f"\n{'':<{width}}".join(_lines(name, value)))


def _lines(name: str, value: Any) -> list[str]:
    if isinstance(value, dict) and value and all(isinstance(row, dict) for row in value.values()):
        columns = max(value.values(), key=len)
        rows = [({column: column for column in columns}, ""), *((row, part) for part, row in value.items())]
        widths = {column: 2 + max(len(str(row.get(column, ""))) for row, _ in rows) for column in columns}
        return ["".join(f"{row.get(name, ''):>{widths[name]}}" for name in columns) + f"  {part}" for row, part in rows]
    if isinstance(value, dict) and all(isinstance(figure, float) for figure in value.values()):
        return [f"{figure:>9.3f}  {part}" for part, figure in value.items()]
    if isinstance(value, dict):
        return [f"{part.replace('_', ' ')}: {', '.join(_lines(part, each))}" for part, each in value.items()]
    if isinstance(value, list):
        return list(map(str, value))
    if isinstance(value, bool):
        return ["yes" if value else "no"]
    if isinstance(value, int):
        return [decimal(value) if "bytes" in name else f"{value:,}"]
    return ["none" if value is None else str(value)]
