"""Shard a batch, then the rows of one fit, over two CPU processes on the loopback interface.

Run this script with no arguments to start both processes.
"""

import socket
import subprocess
import sys

import jax
import numpy as np
from jax.experimental.multihost_utils import process_allgather
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import newtonjax as nj


def fit_logistic_model(X, y):
    return nj.newton_solve(nj.Logistic(l2=1.0), np.zeros(4), args=(X, y))


def run_worker(address, rank):
    jax.config.update("jax_platforms", "cpu")
    jax.distributed.initialize(address, 2, rank, coordinator_bind_address=address)
    sharding = NamedSharding(Mesh(jax.devices(), ("all",)), PartitionSpec("all"))

    # Each process generates the full data only to compare with an unsharded solve.
    rng = np.random.default_rng(0)
    X = rng.standard_normal((64, 50, 4), np.float32)
    y = rng.random((64, 50)) < 1 / (1 + np.exp(-X.sum(axis=2)))

    for name, solve, data in (
        ("batch", jax.vmap(fit_logistic_model), (X, y)),
        ("rows", fit_logistic_model, (X.reshape(-1, 4), y.ravel())),
    ):
        shards = [np.split(array, 2)[rank] for array in data]
        sharded = [jax.make_array_from_process_local_data(sharding, array) for array in shards]
        result = process_allgather(jax.jit(solve)(*sharded), tiled=True)
        difference = np.max(abs(result.w - solve(*data).w))
        if rank == 0:
            print(f"Sharded {name}: {result.message} Difference from one device: {difference:.1e}")


def launch_workers():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    workers = [subprocess.Popen([sys.executable, __file__, address, rank]) for rank in "01"]
    sys.exit(any([worker.wait() for worker in workers]))  # noqa: C419 (Wait for both.)


if __name__ == "__main__":
    run_worker(sys.argv[1], int(sys.argv[2])) if len(sys.argv) > 1 else launch_workers()
