"""Parses a reply from its pieces, as a stream's reader does."""

from ktiree.text.reply_parser import Parsed, ReplyParser
from ktiree.text.tools import tools_by_name


def parse(reply_format, tools, pieces, is_reasoning=False, is_cut_short=False):
    parser = ReplyParser(reply_format, tools_by_name(tools), is_reasoning=is_reasoning)
    parts = [*map(parser.read, pieces[:-1]), parser.finish(pieces[-1], is_cut_short=is_cut_short)]
    calls = [call for part in parts for call in part.tool_calls]
    return Parsed("".join(part.reasoning for part in parts), "".join(part.text for part in parts), calls)
