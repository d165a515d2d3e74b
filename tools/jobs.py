"""Starts `torchrun -m vla_rl.train` on loopback, for the measurements."""

import os
import re
import subprocess
from pathlib import Path

from tests.support.ranks import LOOPBACK, free_port, torchrun


def start(ranks, settings, *options, threads=1, **popen):
    place = ["--nproc-per-node", ranks, "--master-addr", "127.0.0.1", "--master-port", free_port()]
    environment = os.environ | LOOPBACK | {"OMP_NUM_THREADS": str(threads)}
    return subprocess.Popen([*torchrun(*place, *options), *map(str, settings)], env=environment, text=True, **popen)


def ranks_of(job):
    """Their process ids. Linux only."""
    found = [path.read_text() for path in Path(f"/proc/{job.pid}/task").glob("*/children")]
    return sorted(map(int, " ".join(found).split()))


def anonymous_gb(process="self"):
    """Mapped files are not counted, since the kernel shares them between ranks and drops them at will."""
    return int(re.search(r"RssAnon:\s*(\d+)", Path(f"/proc/{process}/status").read_text())[1]) * 1024 / 1e9


def train(folder, ranks, *settings, threads=1):
    job = start(ranks, [*settings, f"output={folder}"], threads=threads, stdout=subprocess.PIPE, stderr=subprocess.PIPE)
    _, errors = job.communicate()
    if job.returncode:
        raise SystemExit(errors)
    return folder
