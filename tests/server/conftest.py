import contextlib
import json

import pytest

from tests.server.tables import PLAN, write_version
from tools.interop.server import Server, wait_for


@pytest.fixture
def serve(command):
    """Starts a server. Its log is shown if the test fails."""
    with contextlib.ExitStack() as stack:

        def serve(*arguments, **options):
            server = stack.enter_context(Server(command, "--poll-seconds", 0.05, *arguments, **options))
            stack.callback(lambda: print(f"--- {arguments}\n{server.log()[-20_000:]}"))
            return server

        yield serve


@pytest.fixture
def folder(command, tmp_path):
    write_version(command, tmp_path / "ranker", 1)
    return tmp_path / "ranker"


@pytest.fixture
def plan(tmp_path):
    (tmp_path / "plan.json").write_text(json.dumps(PLAN))
    return tmp_path / "plan.json"


@pytest.fixture
def fleet(serve, folder, plan):
    """Starts two ranks and their front end, and returns the front end and each rank's replicas."""

    def fleet(*flags, replicas=2):
        common = [folder, "--plan", plan, *flags]
        ranks = [[serve(*common, "--rank", rank) for _ in range(replicas)] for rank in range(2)]
        shards = [f"--shard={rank}={','.join(each.grpc for each in own)}" for rank, own in enumerate(ranks)]
        front = serve(*common, *shards)
        wait_for(lambda: front.is_ready() and front.metric("replica_up") == 2 * replicas, "the fleet")
        return front, ranks

    return fleet
