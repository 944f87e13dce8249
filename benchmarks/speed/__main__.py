"""Time ppl_vae beside its peers, and check that they agree. It uses a GPU where there is one.

Each contender gets a new process. It needs Linux, and `pip install ".[peers]"`.
"""

import argparse
import importlib
import multiprocessing
import os
import queue
import re
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

import numpy as np
from measure import Job, Row, Settings, run_on
from report import print_tables

PARTS = {
    "mlp": "steps.mlp",
    "ladder": "steps.ladder",
    "short": "steps.short",
    "wake-sleep": "steps.wake_sleep",
    "evidence": "evidence.jobs",
    "diffusion": "diffusion.jobs",
    "quantizer": "quantizer.jobs",
    "enumeration": "enumeration.jobs",
    "scaling": "scaling.jobs",
    "families": "families.jobs",
}

parser = argparse.ArgumentParser(prog="python benchmarks/speed", description=__doc__)
parser.add_argument("parts", nargs="*", help=f"any of {', '.join(PARTS)}; by default all")
parser.add_argument("--only", default="", help="a pattern of the jobs' names, as 'numpyro'")
parser.add_argument("--rounds", type=int, default=1, help="turns, of which the median counts")
parser.add_argument("--jobs", type=int, default=1, help="at once, each on its share of the cores")
parser.add_argument("--quick", action="store_true", help="tiny sizes, to see that it works")
args = parser.parse_args()
if unknown := set(args.parts) - PARTS.keys():
    parser.error(f"there is no part {unknown.pop()!r}")

shares: queue.Queue[set[int]] = queue.Queue()
for cores in np.array_split(sorted(os.sched_getaffinity(0)), args.jobs):
    shares.put(set(cores.tolist()))


def alone(fn, *arguments):
    cores = shares.get()
    try:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            return process.submit(run_on, cores, fn, *arguments).result()
    finally:
        shares.put(cores)


def rows_of(job: Job) -> list[Row] | None:
    print(job.name, file=sys.stderr, flush=True)
    try:
        return alone(job.rows)
    except Exception as error:
        print(f"FAILED: {job.name}: {error!r}\n{error.__cause__}", file=sys.stderr)
        return None


with tempfile.TemporaryDirectory() as cache, ThreadPoolExecutor(args.jobs) as threads:
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = cache  # so that nobody finds compiled code
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
    settings, sound = alone(Settings.here, args.quick), True
    print(
        f"On {settings.device}, with {len(os.sched_getaffinity(0)) // args.jobs} CPU cores a job."
    )
    for part in args.parts or PARTS:
        module, function = PARTS[part].split(".")
        jobs = getattr(importlib.import_module(module), function)(settings)
        found = list(
            threads.map(rows_of, [j for j in jobs if re.search(args.only, j.name)] * args.rounds)
        )
        sound &= print_tables([row for rows in found for row in rows or ()]) and None not in found
sys.exit(not sound)
