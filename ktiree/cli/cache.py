"""`ktiree cache`: what the on-disk cache holds."""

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
def list_entries(as_json: AsJson = False) -> None:
    """Show each entry, its size, and when it was written."""
    from ktiree.bundles.disk_cache import cache_entries

    entries = cache_entries()
    rows = [
        {"name": each.name, "bytes": each.size, "written": datetime.date.fromtimestamp(each.written).isoformat()}
        for each in entries
    ]
    if as_json:
        show(json.dumps(rows, indent=2))
        return
    width = max((len(each.name) for each in entries), default=0)
    for each, row in zip(entries, rows, strict=True):
        show(f"{each.name:<{width}}  {decimal(each.size):>9}  {row['written']}")
    note(f"[{decimal(sum(each.size for each in entries))} in {cache_folder()}]")


@app.command()
def remove(name: Annotated[str, typer.Argument(help="An entry's name, or a model as it was loaded.")]) -> None:
    """Remove an entry, or all of a model's. Downloads stay in the hub's own cache."""
    from ktiree.bundles.disk_cache import entries_named, remove_entry

    for entry in entries_named(name):
        remove_entry(entry)
        show(f"Removed {entry.name}, {decimal(entry.size)}.")
