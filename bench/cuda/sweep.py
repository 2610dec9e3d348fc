"""Times each value of SHARDWRIGHT_GPU_TUNING that could suit a workload: python -m bench.cuda.sweep

It prints a Markdown table, a line as each point is measured. Every setting must give the default's bits.
"""

import argparse
import sys

import torch

from bench.cuda import contenders
from bench.cuda.workloads import Batch, Workload, workloads
from shardwright import _native

SHAPES = [f"block_threads={threads},rows_in_flight={rows}" for threads in (128, 256) for rows in (4, 2)]
IDS_PER_BLOCK = [f"ids_per_block={ids}" for ids in (24, 96, 384)]
MOST_SMALL_CALL_BAGS = 65_535


def settings_for(workload: Workload, batch_size: int) -> list[str]:
    """The default first."""
    factors = {table.pooling_factor for table in workload.tables}
    settings = ["", "kernel=general"]
    settings += [f"kernel=plain_bags,{shape}" for shape in SHAPES]
    settings += [f"kernel=long_bags,{ids}" for ids in IDS_PER_BLOCK]
    if max(factors) < 2:
        settings += [f"kernel=one_id_bags,{shape}" for shape in SHAPES]
    if len(factors) > 1:
        settings += [f"small_call_bags=0,long_bag_ids={ids}" for ids in (16, 64, 256)]
    if batch_size * len(workload.tables) <= MOST_SMALL_CALL_BAGS:
        settings += [f"small_call_bags={MOST_SMALL_CALL_BAGS},{ids}" for ids in IDS_PER_BLOCK]
    return settings


def time_setting(
    setting: str, look_up: contenders.Lookup, batches: list[Batch], batch_size: int, seconds: float
) -> float:
    _native.set_gpu_tuning("")
    expected = look_up(batches[0])
    _native.set_gpu_tuning(setting)
    if not torch.equal(look_up(batches[0]), expected):
        sys.exit(f"error: {setting} changes the outputs")
    return contenders.seconds_per_call([look_up], batches, batch_size, seconds)[0]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rehearse", action="store_true", help="tiny sizes, for an emulated GPU")
    is_rehearsal = parser.parse_args().rehearse
    device = contenders.choose_device(is_rehearsal)

    print("| Workload | Batch | Default, µs | Best, µs | Best setting |\n" + "|---" * 5 + "|")
    for workload in workloads(is_rehearsal):
        look_up = contenders.our_lookup(workload, device)
        for size in workload.batch_sizes[-1:] if is_rehearsal else workload.batch_sizes:
            batches = workload.batches(size, device)
            times = {
                setting: 1e6 * time_setting(setting, look_up, batches, size, 0 if is_rehearsal else 0.01)
                for setting in settings_for(workload, size)
            }
            for setting, us in times.items():
                print(f"{workload.name} {size} {setting or 'default'}: {us:.1f} µs", file=sys.stderr)
            best = min(times, key=times.__getitem__)
            print(
                f"| {workload.name} | {size} | {times['']:.1f} | {times[best]:.1f} | {best or 'default'} |", flush=True
            )


if __name__ == "__main__":
    with torch.inference_mode():
        main()
