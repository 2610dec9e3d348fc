"""Calls that meet a signal, a fork, a limit on memory, or the interpreter's end. It runs as a process of its own."""

import os
import resource
import signal
import sys
import threading
import time
from pathlib import Path

import pytest
import torch
from torchrec import EmbeddingBagCollection

import shardwright
from shardwright._torch import weights
from tests.python.models import Holder, Ranker, assert_close, bags, batch, exact, seeded

torch.set_num_threads(1)  # PyTorch's own threads do not survive a fork.
torch.set_grad_enabled(False)


class SignalInMidRead:
    """The first read of a tensor sends this process a signal, and goes on once the handler has been called."""

    def __init__(self, handler):
        self._handler, self._read, self._handled = handler, weights.Weights.read_bytes, threading.Event()

    def __enter__(self):
        def handle(*_):
            self._handled.set()
            self._handler()

        def read(*arguments):
            weights.Weights.read_bytes = self._read
            os.kill(os.getpid(), signal.SIGUSR1)
            assert self._handled.wait(60)
            time.sleep(0.2)
            return self._read(*arguments)

        signal.signal(signal.SIGUSR1, handle)
        weights.Weights.read_bytes = read

    def __exit__(self, *_):
        assert self._handled.is_set()


def ctrl_c():
    raise KeyboardInterrupt


def a_handler_finds_reload_and_updates_imported():
    exact(Ranker())
    assert {"shardwright._torch.serving", "shardwright._torch.updates"} <= sys.modules.keys()


def ctrl_c_leaves_earlier_files_and_weights_whole():
    serving, newer, unsharded = exact(Ranker()), seeded(Ranker(), 1), Ranker()
    Path("model").write_text("earlier")
    torch.save(newer.state_dict(), "saved")
    for call in (
        lambda: shardwright.export(newer, "model"),
        lambda: shardwright.convert("saved", newer, "model"),
        lambda: shardwright.reload(serving, newer),
        lambda: serving.load_state_dict(newer.state_dict()),
        lambda: exact(unsharded),
    ):
        with SignalInMidRead(ctrl_c), pytest.raises(KeyboardInterrupt):
            call()
    while threading.active_count() > 1:
        time.sleep(0.01)
    assert Path("model").read_text() == "earlier"
    assert not [name for name in os.listdir() if "model" in name and name != "model"]
    assert isinstance(unsharded.ebc, EmbeddingBagCollection)
    assert_close(serving(batch()), Ranker()(batch()))


def ctrl_c_ends_a_search_that_would_take_hours():
    tables = [{"name": f"t{i}", "num_embeddings": (37 * i % 97 + 1) * 10**5, "embedding_dim": 128} for i in range(26)]
    signal.signal(signal.SIGALRM, lambda *_: ctrl_c())
    signal.setitimer(signal.ITIMER_REAL, 0.5)
    options = {"compute_device": "cuda", "device_memory_size": "2.4GB", "topology": {"serving": "per_rank"}}
    with pytest.raises(KeyboardInterrupt):
        shardwright.plan({"tables": tables}, world_size=8, effort=10_000, **options)
    while threading.active_count() > 1:  # The search itself ends too.
        time.sleep(0.01)


def a_handler_may_reload_and_serve_during_a_reload():
    serving = exact(Ranker())

    def handler():
        assert_close(serving(batch()), Ranker()(batch()))
        shardwright.reload(serving, seeded(Ranker(), 2))

    with SignalInMidRead(handler):
        shardwright.reload(serving, seeded(Ranker(), 1))
    assert_close(serving(batch()), seeded(Ranker(), 2)(batch()))


def repeat(call, done):
    while not done.is_set():
        call()


def busy_threads(model, done):
    newer, large = Ranker(), batch(samples=3000)
    calls = [
        lambda: model(large),
        lambda: shardwright.update_rows(model, "user", [3], newer.ebc.embedding_bags["user"].weight[3:4]),
        lambda: shardwright.reload(model, newer),
        lambda: shardwright.export(newer, "busy"),
    ]
    threads = [threading.Thread(target=repeat, args=(call, done), daemon=True) for call in calls]
    for thread in threads:
        thread.start()
    return threads


def a_child_forked_at_any_moment_serves_and_updates():
    model, features, done = exact(Ranker()), batch(), threading.Event()
    expected, threads = model(features), busy_threads(model, done)
    for _ in range(40):
        if (child := os.fork()) == 0:
            signal.signal(signal.SIGALRM, signal.SIG_DFL)
            signal.alarm(60)
            code = 1
            try:
                assert_close(model(features), expected)
                shardwright.update_rows(model, "user", torch.arange(50), torch.zeros(50, 32))
                code = int(model.ebc(features)["user"].any())
            finally:
                os._exit(code)
        assert os.waitpid(child, 0)[1] == 0
    done.set()
    for thread in threads:
        thread.join()


def lack_of_memory_is_one_of_our_errors():
    model = Holder(ebc=EmbeddingBagCollection([bags("user", 1024, rows=2**15)]))
    serving, large = exact(model.ebc, threads=1), batch(samples=2**15, keys=["user"])
    used = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (used + 2**25, resource.RLIM_INFINITY))
    for call in (
        lambda: exact(model),
        lambda: shardwright.reload(serving, model.ebc),
        serving.state_dict,
        lambda: serving(large),
    ):
        with pytest.raises(shardwright.UnavailableError):
            call()
    resource.setrlimit(resource.RLIMIT_AS, (resource.RLIM_INFINITY, resource.RLIM_INFINITY))
    assert_close(serving(batch()).values(), model.ebc(batch()).values(), 1e-5)


def the_interpreter_ends_while_daemon_threads_are_in_calls():
    busy_threads(exact(Ranker()), threading.Event())
    time.sleep(0.3)


for scenario in sys.argv[1:]:
    globals()[scenario]()
    Path(scenario).touch()
