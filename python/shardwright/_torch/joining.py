"""Makes the `shardwright` command one rank of the group that torchrun, or --processes, has described."""

import atexit
import ipaddress
import os
import socket
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from shardwright import _native
from shardwright._torch.transport import over_group


def join(at: dict[str, Any], timeout: timedelta) -> _native.ProcessGroup:
    """`at` has the fields of comm/rendezvous.h. With a master on loopback, nothing listens anywhere else."""
    host = "127.0.0.1" if at["master_address"] == "localhost" else at["master_address"]
    hosts_store = at["rank"] == 0 and not at["launcher_hosts_store"]
    listener = at["listening_socket"] if hosts_store else None
    if _is_loopback(host):
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
        os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
        if hosts_store and listener is None:
            family = socket.AF_INET6 if ":" in host else socket.AF_INET
            listener = socket.create_server((host, at["master_port"]), family=family).detach()
    store = dist.TCPStore(
        host, at["master_port"], None, hosts_store, timeout, wait_for_workers=False, master_listen_fd=listener
    )
    # A launcher's store outlives groups, so each join has keys of its own.
    attempt = f"shardwright/{at['attempt']}"
    number = store.add(f"{attempt}/joins/{at['rank']}", 1)
    keys = dist.PrefixStore(f"{attempt}/{number}", store)
    has_gpus = _native.gpu_count() > 0 and torch.cuda.is_available()
    backend = "cpu:gloo,cuda:nccl" if has_gpus else "gloo"  # NCCL starts only if it is used.
    dist.init_process_group(backend, store=keys, rank=at["rank"], world_size=at["world_size"], timeout=timeout)
    atexit.register(dist.destroy_process_group)
    dist.all_reduce(torch.zeros(1))  # Rank 0 must not leave with the store while another is still joining.
    assert dist.group.WORLD is not None
    return over_group(dist.group.WORLD, timeout, at["local_rank"] if has_gpus else None)


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:  # A name.
        return False
