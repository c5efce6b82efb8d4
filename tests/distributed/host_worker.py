"""One of the two processes that test_hosts.py starts. A failed check ends it with a nonzero exit status."""

import argparse

import numpy as np
import pytest

from sgf_jax.distributed import hosts
from sgf_jax.errors import UserError


def check_all_gather(process_index):
    expected_shards = [range(2), range(2, 5)]
    assert hosts.get_host_shard(5) == expected_shards[process_index]
    rows = np.arange(10).reshape(5, 2) + 1e-12  # a conversion to float32 would lose the fraction
    np.testing.assert_array_equal(hosts.all_gather(rows[hosts.get_host_shard(5)]), rows)
    local_rows = rows[:0] if process_index == 0 else rows[:3]
    np.testing.assert_array_equal(hosts.all_gather(local_rows), rows[:3])


def check_broadcast(process_index):
    primary_array = np.float32([-0.0, np.nan, 1e-42])  # floating-point arithmetic could change these bits
    local_array = primary_array if process_index == 0 else primary_array + np.float32(1)
    assert hosts.broadcast_arrays({"array": local_array})["array"].tobytes() == primary_array.tobytes()
    assert hosts.broadcast_json((process_index, "a\nb"), tuple[int, str]) == (0, "a\nb")


def check_distributed_flags(process_index):
    flags = hosts.DistributedFlags()
    results = [flags.exchange([process_index == 1 and step == 1, False]) for step in range(4)]
    assert results == [[step == 2, False] for step in range(4)]
    flags.exchange([True, True])
    flags.clear(index=1)
    assert flags.exchange([False, False]) == [True, False]


def check_mismatch_detection(process_index):
    if process_index == 0:
        hosts.check_equal_across_hosts(process_index, description="numbers")
    else:
        with pytest.raises(UserError, match="numbers differ"):
            hosts.check_equal_across_hosts(process_index, description="numbers")


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--coordinator")
    parser.add_argument("--processes", type=int)
    parser.add_argument("--process", type=int)
    args = parser.parse_args()
    hosts.initialize_cluster(args.coordinator, args.processes, args.process, local_devices=None)
    check_all_gather(args.process)
    check_broadcast(args.process)
    check_distributed_flags(args.process)
    hosts.wait_for_all_hosts()
    check_mismatch_detection(args.process)


if __name__ == "__main__":
    main()
