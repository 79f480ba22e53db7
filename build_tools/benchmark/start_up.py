"""Times `ktiree run` from its start to Granite's first token, with a cold and with a warm on-disk cache."""

import statistics
import tempfile
from pathlib import Path

from build_tools.benchmark.commands import command_costs
from build_tools.benchmark.interleaving import Results
from build_tools.benchmark.models import GRANITE

_RUN = ["run", GRANITE, "Why is the sky blue?", "--weights", "int4", "--max-tokens", 1]


def start_up(rounds: int) -> Results:
    with tempfile.TemporaryDirectory() as cache:
        first, *later = (command_costs(Path(cache), *_RUN) for _ in range(1 + rounds))
        (weights,) = Path(cache).rglob("weights.irpa")
        first["weights MB"] = weights.stat().st_size / 1e6
    medians = {unit: statistics.median(each[unit] for each in later) for unit in later[0]}
    return {"first start": first, "later start": medians}
