"""The log, when its reader is slow or gone."""

import logging
import os
import re

from ktiree.server.log import BackgroundHandler


def write(handler, text):
    handler.handle(logging.makeLogRecord({"msg": text}))


def test_a_full_pipe_blocks_nobody_and_every_line_is_written_or_counted():
    reading, writing = os.pipe()
    handler, line = BackgroundHandler(writing, max_waiting=4), "x" * 100_000  # More than a pipe holds.
    for _ in range(20):
        write(handler, line)
    with os.fdopen(reading) as log:
        read = [log.readline() for _ in range(4)]
        write(handler, "last")
        while read[-1] != "last\n":
            read.append(log.readline())
    os.close(writing)
    dropped = sum(map(int, re.findall(r"\((\d+) lines were dropped", "".join(read))))
    assert (dropped >= 15, read.count(line + "\n") + dropped) == (True, 20)


def test_lines_are_let_go_once_the_reader_has_gone():
    reading, writing = os.pipe()
    os.close(reading)
    handler = BackgroundHandler(writing, max_waiting=1)
    for _ in range(3):
        write(handler, "line")
        handler.flush()
    os.close(writing)
    assert handler._dropped == 0
