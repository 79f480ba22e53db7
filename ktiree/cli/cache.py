"""`ktiree cache`: lists and removes the packed models and compiled modules on disk."""

import datetime
import json
from typing import Annotated

import typer
from rich.filesize import decimal

from ktiree.cli.options import AsJson
from ktiree.cli.terminal import show
from ktiree.utils.files import cache_folder
from ktiree.utils.progress import note

app = typer.Typer(help="List or remove packed models and compiled modules.", no_args_is_help=True)


@app.command("list")
def list_items(as_json: AsJson = False) -> None:
    """Show each cached item, its size, and when it was written."""
    from ktiree.bundles.disk_cache import cache_entries

    items = cache_entries()
    rows = [
        {"name": each.name, "bytes": each.size, "written": datetime.date.fromtimestamp(each.written).isoformat()}
        for each in items
    ]
    if as_json:
        show(json.dumps(rows, indent=2))
        return
    width = max((len(each.name) for each in items), default=0)
    for each, row in zip(items, rows, strict=True):
        show(f"{each.name:<{width}}  {decimal(each.size):>9}  {row['written']}")
    note(f"[{decimal(sum(each.size for each in items))} in {cache_folder()}]")


@app.command()
def remove(name: Annotated[str, typer.Argument(help="An item's name, or a model as it was loaded.")]) -> None:
    """Remove one cached item, or all items of a model. Downloads stay in the hub's own cache."""
    from ktiree.bundles.disk_cache import entries_named, remove_entry

    for item in entries_named(name):
        remove_entry(item)
        show(f"Removed {item.name}, {decimal(item.size)}.")
