"""Starts `torchrun -m vla_rl.train` on loopback, for the measurements."""

import os
import subprocess

from tests.support.ranks import LOOPBACK, free_port, torchrun


def start(ranks, settings, *options, threads=1, **popen):
    place = ["--nproc-per-node", ranks, "--master-addr", "127.0.0.1", "--master-port", free_port()]
    environment = os.environ | LOOPBACK | {"OMP_NUM_THREADS": str(threads)}
    return subprocess.Popen([*torchrun(*place, *options), *map(str, settings)], env=environment, text=True, **popen)


def train(folder, ranks, *settings, threads=1):
    job = start(ranks, [*settings, f"output={folder}"], threads=threads, stdout=subprocess.PIPE, stderr=subprocess.PIPE)
    _, errors = job.communicate()
    if job.returncode:
        raise SystemExit(errors)
    return folder
