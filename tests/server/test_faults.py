"""Two ranks of two replicas under steady load, while processes and files come and go.

SHARDWRIGHT_FAULT_SECONDS sets how long it runs, and SHARDWRIGHT_FAULT_SEED what happens.
"""

import collections
import contextlib
import os
import random
import shutil
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

from tests.server.tables import (
    flip_a_bit,
    request,
    state_of,
    update_path,
    write_checkpoint,
    write_update,
    write_version,
)
from tools.interop.server import call, memory_of, wait_for

CLIENTS = 4


class Faults:
    """Each public method is one fault. A rank always keeps one replica that the front end sees as up."""

    def __init__(self, command, folder, front, ranks, rng):
        self._command, self._folder, self._front, self._ranks, self._rng = command, folder, front, ranks, rng
        self._down = {}  # By rank: the replica, and what brings it back.
        self._numbers, self._next_number = [1], 2
        self.updates = {1: 0}  # Of every version that has been whole.

    def _take_down(self, fault, remedy):
        rank = self._rng.randrange(2)
        self._bring_back(rank)
        replica = self._rng.choice(self._ranks[rank])
        fault(replica)
        self._down[rank] = replica, remedy

    def _bring_back(self, rank):
        if rank in self._down:
            replica, remedy = self._down.pop(rank)
            remedy(replica)
        wait_for(lambda: self._front.metric("replica_up", rank=rank) == 2, "a replica to rejoin")

    def _new_number(self):
        self._next_number += 1
        return self._next_number - 1

    def kill(self):
        self._take_down(lambda replica: replica.kill(), lambda replica: replica.start())

    def stop(self):
        self._take_down(
            *(lambda each, sent=sent: each.process.send_signal(sent) for sent in (signal.SIGSTOP, signal.SIGCONT))
        )

    def terminate(self):
        def restart(replica):
            assert replica.process.wait(60) == 0
            replica.start()

        self._take_down(lambda replica: replica.process.terminate(), restart)

    def recover(self):
        for rank in range(2):
            self._bring_back(rank)

    def roll_out(self):
        number = self._new_number()
        self.updates[number] = 0
        write_version(self._command, self._folder, number)
        self._numbers.append(number)
        if len(self._numbers) > 20:
            shutil.rmtree(self._folder / str(self._numbers.pop(0)))

    def roll_back(self):
        if len(self._numbers) > 1:
            shutil.rmtree(self._folder / str(self._numbers.pop()))

    def update(self):
        number = self._numbers[-1]
        self.updates[number] += 1
        write_update(self._folder, number, self.updates[number])

    def break_update(self):
        number = self._numbers[-1]
        update_path(self._folder, number, self.updates[number] + 1).write_bytes(self._rng.randbytes(100))

    def break_version(self):
        """Every process sees the damage, or only one rank does."""
        path = self._folder / ".broken/model.safetensors"
        number = self._new_number()
        write_checkpoint(self._command, path, number)
        if key := self._rng.choice([None, "user", "seen"]):
            flip_a_bit(path, key)
        else:
            path.write_bytes(path.read_bytes()[:-5])
        path.parent.rename(self._folder / str(number))

    def newest(self):
        return self._numbers[-1], self.updates[self._numbers[-1]]


def test_no_request_fails_and_no_answer_mixes_versions(fleet, command, folder, capsys):
    seed, seconds = (
        int(os.environ.get(f"SHARDWRIGHT_FAULT_{name}", default)) for name, default in (("SEED", 1), ("SECONDS", 30))
    )
    front, ranks = fleet("--keep-seconds", 5, "--drain-seconds", 0.3, "--poll-seconds", 0.3)
    rng, is_over = random.Random(seed), threading.Event()
    faults = Faults(command, folder, front, ranks, rng)
    weights = {"kill": 2, "stop": 2, "terminate": 1, "recover": 1, "update": 6, "roll_out": 2, "roll_back": 1}
    weights |= {"break_update": 1, "break_version": 1}
    latest, longest = [None] * CLIENTS, [0] * CLIENTS

    def send_requests(client):
        seen = collections.Counter()
        with contextlib.closing(front.connect()) as connection:
            try:
                while not is_over.is_set():
                    start = time.monotonic()
                    status, answer = call(connection, "/v2/models/ranker/infer", request())
                    longest[client] = max(longest[client], time.monotonic() - start)
                    assert status == 200, answer
                    version, updates = latest[client] = state_of(answer)
                    assert 0 <= updates <= faults.updates[version]
                    seen[version, updates] += 1
            finally:
                is_over.set()
        return seen

    done, end = collections.Counter(), time.monotonic() + seconds
    with ThreadPoolExecutor(CLIENTS) as pool:
        clients = [pool.submit(send_requests, client) for client in range(CLIENTS)]
        try:
            while (time.monotonic() < end or len(done) < len(weights)) and not is_over.wait(rng.uniform(0, 0.6)):
                (fault,) = rng.choices(list(weights), list(weights.values()))
                getattr(faults, fault)()
                done[fault] += 1
            faults.recover()
            wait_for(lambda: is_over.is_set() or latest == [faults.newest()] * CLIENTS, "the newest state")
        finally:
            is_over.set()
        seen = sum((client.result() for client in clients), collections.Counter())
    with capsys.disabled():
        print(f"\nseed {seed}: {seen.total()} answers from {len(seen)} states, the slowest in {max(longest):.2f} s")
        print(f"faults: {dict(done)}; the front end's peak memory: {memory_of(front.process.pid, 'VmHWM') >> 20} MiB")
    assert len(seen) > 5
