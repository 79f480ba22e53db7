"""Reports a request's token counts and speeds, as `timings` in its response and in the log, without its content."""

import logging
from collections.abc import Sequence

from ktiree.engine.generation import Generation
from ktiree.errors import printable
from ktiree.server.refusals import Json

log = logging.getLogger("ktiree.server")
_MAX_LOGGED_TOOLS = 8


def timings(jobs: Sequence[Generation]) -> Json:
    """Returns llama-server's `timings`. Several choices run side by side, so each time is that of the slowest."""
    counts = [job.statistics for job in jobs]
    prefilled, decoded = sum(each.prefilled for each in counts), sum(each.decoded for each in counts)
    found: Json = {"cache_n": sum(each.cached for each in counts), "prompt_n": prefilled}
    found |= _speeds("prompt", prefilled, max(each.prefill_seconds for each in counts))
    found["predicted_n"] = sum(job.reply_length for job in jobs)
    # A reply's first token comes from the prefill, so it does not count toward the decode speed.
    found |= _speeds("predicted", decoded, max(each.decode_seconds for each in counts))
    if drafted := sum(each.drafted for each in counts):
        found |= {"draft_n": drafted, "draft_n_accepted": sum(each.accepted for each in counts)}
    return found


def _speeds(name: str, tokens: int, seconds: float) -> Json:
    return {
        f"{name}_ms": round(1000 * seconds, 3),
        f"{name}_per_token_ms": round(1000 * seconds / tokens, 3) if tokens else 0.0,
        f"{name}_per_second": round(tokens / seconds, 2) if seconds else 0.0,
    }


def log_request(route: str, status: int, seconds: float, jobs: Sequence[Generation], left_out: Sequence[str]) -> None:
    """Logs one line for a request. `left_out` lists the types of the tools that the model was not shown."""
    parts = [f"{route} {status} in {seconds:.2f} s"]
    if jobs:
        taken = timings(jobs)
        parts.append("prompt: {cache_n} cached, {prompt_n} computed at {prompt_per_second:.0f}/s".format_map(taken))
        parts.append("reply: {predicted_n} tokens at {predicted_per_second:.1f}/s".format_map(taken))
        if "draft_n" in taken:
            parts.append("{draft_n_accepted} of {draft_n} drafted tokens accepted".format_map(taken))
    if left_out:
        named = (printable(" ".join(each.split())[:40]) for each in list(dict.fromkeys(left_out))[:_MAX_LOGGED_TOOLS])
        parts.append(f"tools left out: {', '.join(named)}")
    log.info("; ".join(parts))
