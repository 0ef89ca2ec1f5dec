"""What `srun` starts on each node. The recipe is its argument, and is not composed again, so its text stays text."""

import os
import subprocess
import sys

import yaml

from . import tracebacks
from .command import guarded, run_and_print
from .jobs import validate


def run(recipe: str) -> None:
    keys = yaml.safe_load(recipe)
    if keys["launch"]["nodes"] > 1 and not keys["launch"]["rendezvous"]:
        nodes = subprocess.check_output(["scontrol", "show", "hostnames", os.environ["SLURM_JOB_NODELIST"]], text=True)
        keys["launch"]["rendezvous"] = f"{nodes.split()[0]}:{20000 + int(os.environ['SLURM_JOB_ID']) % 10000}"
    run_and_print(validate(keys))


if __name__ == "__main__":
    sys.exit(guarded(lambda: run(sys.argv[1]), show_traceback=tracebacks.FLAG in sys.argv[2:]))
