"""Progress bars and notes on standard error."""

import contextlib
import sys
from collections.abc import Callable, Iterator

from ktiree.errors import printable

Report = Callable[[float, float], None]  # Takes the bytes done and the total.


@contextlib.contextmanager
def progress_bar(description: str, *, shown: bool, in_bytes: bool = True) -> Iterator[Report]:
    """Shows a progress bar, which pulses until the first report."""
    if not shown:
        yield lambda done, total: None
        return
    from rich import progress  # Imported here, because a start from the cache shows no bar.
    from rich.console import Console

    amounts = [progress.DownloadColumn(), progress.TransferSpeedColumn()] if in_bytes else []
    columns = progress.TextColumn(f"{description:<11}"), progress.BarColumn(), *amounts, progress.TimeElapsedColumn()
    with progress.Progress(*columns, console=Console(stderr=True), redirect_stdout=False) as bar:
        task = bar.add_task(description, total=None)
        yield lambda done, total: bar.update(task, completed=done, total=total)
        if not in_bytes:
            bar.update(task, completed=1, total=1)


def note(text: str) -> None:
    """Writes a line to standard error, unless that is closed or full."""
    with contextlib.suppress(OSError):
        print(printable(text), file=sys.stderr, flush=True)
