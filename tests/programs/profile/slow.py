"""A job that is slow for the cause that its argument names, as slow.c is."""

import os
import sys
import time

import mpi4py

# Loading mpi4py and ending Python take CPU time, which is not to be part of the run.
mpi4py.rc.initialize = False
from mpi4py import MPI  # noqa: E402

MPI.pickle.dumps(0)
MPI.Init()

STEP = 0.03
LONG_BYTES = 1 << 20
world = MPI.COMM_WORLD
rank, size = world.rank, world.size


def steps(is_slow):
    for _ in range(2):
        time.sleep(STEP * (10 if is_slow else 1))
        world.allreduce(rank)


def ping_pong(rounds, length):
    sent, received = bytearray(length), bytearray(length)
    for _ in range(rounds):
        world.Sendrecv(sent, rank ^ 1, recvbuf=received, source=rank ^ 1)


def share_a_core():
    os.sched_setaffinity(0, [world.bcast(min(os.sched_getaffinity(0)))])
    end = time.thread_time() + 0.15
    while time.thread_time() < end:
        pass


def write_a_file():
    mode = MPI.MODE_CREATE | MPI.MODE_WRONLY | MPI.MODE_DELETE_ON_CLOSE
    file, data = MPI.File.Open(MPI.COMM_SELF, f"scratch{rank}", mode), bytearray(LONG_BYTES)
    end = time.monotonic() + 0.5
    while time.monotonic() < end:
        file.Write_at(0, data)
    file.Close()


def tiny_messages():
    end, batches = time.monotonic() + 0.3, 0
    while world.bcast(batches < 7 or time.monotonic() < end):
        ping_pong(1000, 8)
        batches += 1


def until_stopped():
    step = 0
    while world.bcast(step < 20 or not os.path.exists("stop")):
        time.sleep(STEP)
        ping_pong(1, 1000)
        if step == 2 and rank == 0:
            print("connected", flush=True)
        step += 1


{
    "none": lambda: steps(True),
    "work": lambda: steps(rank == size - 1),
    "host": lambda: steps(rank >= size // 2),
    "cores": share_a_core,
    "path": lambda: ping_pong(2, LONG_BYTES // 2),
    "failover": until_stopped,
    "tiny": tiny_messages,
    "files": write_a_file,
}[sys.argv[1]]()
MPI.Finalize()
