"""Mistreats a model many times over: `run_stress.py CASE MODEL ROUNDS SHARDS`. A hang ends it with a traceback."""

import atexit
import faulthandler
import os
import random
import signal
import sys
import threading
import time

if sys.argv[1:2] == ["exit"]:  # Registered before ktiree's own handler, so that it runs after that.
    atexit.register(lambda: at_exit())

import ktiree
from ktiree.bundles import disk_cache, modules, reader
from ktiree.checkpoints import families
from ktiree.engine import loading

PROMPTS = ["x" * 70 + "abc"[index % 3] * (30 * index + 1) for index in range(3)]
SETTINGS = {"max_tokens": 3, "end_tokens": []}
PATIENCE = 120


def results(model):
    return model.generate(PROMPTS, **SETTINGS), model.logits(range(70)).tobytes()


def each_round():
    for _ in range(ROUNDS):
        faulthandler.dump_traceback_later(PATIENCE, exit=True)
        yield


def load(runtime=None):
    return ktiree.load(SOURCE, context=512, progress=False, runtime=runtime or ktiree.Runtime(shards=SHARDS))


class Neighbour(threading.Thread):
    """Keeps using the model, and checks every result."""

    def __init__(self, model):
        super().__init__(daemon=True)
        self.model, self.wanted, self.rounds, self.stops = model, results(model), 0, False
        self.start()

    def run(self):
        while not self.stops:
            assert results(self.model) == self.wanted
            self.rounds += 1

    def stop(self):
        rounds = self.rounds
        while self.rounds == rounds and self.is_alive():
            time.sleep(0.01)
        self.stops = True
        self.join()


def interrupts():
    def interrupt(*_):
        raise KeyboardInterrupt

    neighbour = Neighbour(model := load())
    start = time.perf_counter()
    results(model)
    span = time.perf_counter() - start
    signal.signal(signal.SIGALRM, interrupt)
    for _ in each_round():
        try:
            signal.setitimer(signal.ITIMER_REAL, span * random.random() ** 2 + 1e-5)
            while True:
                results(model)
                list(model.generate(PROMPTS[0], stream=True, **SETTINGS))
        except KeyboardInterrupt:
            pass
        assert results(model) == neighbour.wanted
    neighbour.stop()


def remembering(function):
    first = {}
    return lambda *arguments: first.get("result") or first.setdefault("result", function(*arguments))


def closes():
    # Hashing the sources and reading the config again would take over half of each round.
    unchanged = [(modules, "cached_module"), (disk_cache, "fingerprint"), (loading, "_cache_sizes")]
    for owner, name in [*unchanged, (families, "read_config"), (reader, "read_manifest")]:
        setattr(owner, name, remembering(getattr(owner, name)))
    wanted = load().logits(range(65)).tobytes()
    for _ in each_round():
        with ktiree.Runtime(threads=2, shards=SHARDS) as runtime, load(runtime) as model:
            assert model.logits(range(65)).tobytes() == wanted
            model.generate("ab", max_tokens=3)


def forks():
    neighbour = Neighbour(model := load())
    settings = SETTINGS | {"max_tokens": 60, "banned_tokens": [*range(64), *range(90, 259)]}  # Only letters.
    whole, stream = model.generate("a", **settings), model.generate("a", stream=True, **settings)
    begun = next(stream)
    for _ in each_round():
        time.sleep(random.random() / 50)
        if (child := os.fork()) == 0:
            signal.alarm(PATIENCE)
            os._exit(results(model) != neighbour.wanted or begun + "".join(stream) != whole)
        assert os.waitpid(child, 0)[1] == 0
    neighbour.stop()


def exit():
    global at_exit
    model, draft = load(), load()
    wanted = Neighbour(model).wanted[0]
    next(each_round())

    def at_exit():
        assert model.generate(PROMPTS, draft=draft, **SETTINGS) == wanted
        threading.excepthook = lambda _: None  # Closing fails the neighbour's request.
        model.close()
        print("after the exit")


if __name__ == "__main__":
    SOURCE, ROUNDS, SHARDS = sys.argv[2], int(sys.argv[3]), int(sys.argv[4])
    random.seed(0)
    {case.__name__: case for case in (interrupts, closes, forks, exit)}[sys.argv[1]]()
    print("ok")
