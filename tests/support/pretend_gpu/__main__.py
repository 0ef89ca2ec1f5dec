"""Runs a command on the pretend GPU: `python tests/support/pretend_gpu [--gpus 2] [--memory GIB] COMMAND ...`."""

import argparse
import os
import sys
import sysconfig
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from pretend_gpu import environment, why_unavailable

parser = argparse.ArgumentParser("pretend_gpu", description="Run a command, offline, on a pretend CUDA device.")
parser.add_argument("--gpus", type=int, default=1, help="how many devices there are")
parser.add_argument("--memory", type=float, default=80, help="the GiB of each")
parser.add_argument("command", help="such as prefloop, python, torchrun or SCRIPT.py")
parser.add_argument("arguments", nargs=argparse.REMAINDER)
options = parser.parse_args()
if reason := why_unavailable():
    sys.exit(reason)

variables = environment(options.gpus, options.memory)
variables["PATH"] = os.pathsep.join([sysconfig.get_path("scripts"), variables.get("PATH", "")])
command = [*([sys.executable] if options.command.endswith(".py") else []), options.command, *options.arguments]
try:
    os.execvpe(command[0], command, variables)
except OSError as error:
    sys.exit(f"{options.command}: {error.strerror}")
