"""Raises KeyboardInterrupt at each place where Python could deliver Ctrl-C, one place after another."""

import inspect
import itertools
import sys

from paths import ROOT

_PACKAGE = str(ROOT / "ktiree")


def each_interruption(action):
    """Runs `action` with an interrupt at its first place, then at its second, and so on, and yields after each.

    The places are where ktiree's functions begin, and where the C functions that they call return.
    """
    for place in itertools.count():
        places = itertools.count()

        def interrupt(frame, event, _, place=place, places=places):
            is_place = event in ("call", "c_return") and frame.f_code.co_filename.startswith(_PACKAGE)
            # A generator that is being collected cannot pass an exception on.
            if is_place and not frame.f_code.co_flags & inspect.CO_GENERATOR and next(places) == place:
                raise KeyboardInterrupt  # This also removes the hook.

        try:
            sys.setprofile(interrupt)
            action()
        except KeyboardInterrupt:
            pass
        else:
            assert place, "it met no place to interrupt"
            return
        finally:
            sys.setprofile(None)
        yield place
