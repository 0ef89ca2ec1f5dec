"""What is installed, and which devices and folders a job would get."""

import os
import platform
import shutil
import sysconfig
import tempfile
from collections.abc import Iterator
from importlib import metadata
from pathlib import Path

import psutil
import torch
from packaging.requirements import Requirement

from ...core.caching.cache import cache_folder
from .check import Check

GIB = 2**30
PACKAGES = ("torch", "transformers", "peft", "trl", "accelerate", "datasets", "deepspeed")


def check_versions() -> Iterator[Check]:
    installed = {name: dist.version for name in PACKAGES for dist in list(metadata.distributions(name=name))[:1]}
    listed = ", ".join(f"{name} {version}" for name, version in installed.items())
    yield Check("versions", "ok", f"Python {platform.python_version()}, {listed}")
    for wanted in map(Requirement, metadata.requires("prefloop") or ()):
        version = installed.get(wanted.name)
        if version and not wanted.specifier.contains(version, prereleases=True):
            advice = f"Run `pip install '{wanted.name}{wanted.specifier}'`."
            yield Check(wanted.name, "failed", f"{version} is not a version that prefloop is tested with", advice)


def check_devices() -> Iterator[Check]:
    yield Check("CPU", "ok", f"{psutil.cpu_count()} cores, {psutil.virtual_memory().total / GIB:.0f} GiB of memory")
    if not torch.cuda.is_available():
        yield _without_gpu()
        return
    yield Check("CUDA", "ok", f"version {torch.version.cuda}")
    for index in range(torch.cuda.device_count()):
        free, total = torch.cuda.mem_get_info(index)
        name = f"GPU {index}"
        found = f"{torch.cuda.get_device_name(index)}, {free / GIB:.0f} of {total / GIB:.0f} GiB free"
        if torch.cuda.get_device_capability(index) < (8, 0):
            yield Check(name, "note", f"{found}, without bf16", "Jobs run in fp32 and without fused kernels.")
        elif free < 0.9 * total:
            yield Check(name, "note", found, "Another program uses it. CUDA_VISIBLE_DEVICES chooses other GPUs.")
        else:
            yield Check(name, "ok", found)
    has_compiler = os.environ.get("CC") or shutil.which("gcc") or shutil.which("clang")
    if not has_compiler or not Path(sysconfig.get_path("include"), "Python.h").is_file():
        advice = "Install gcc and Python's headers (python3-dev), with which Triton builds the loss of `sft`."
        yield Check("C compiler", "note", "it or Python.h is missing", advice)


def _without_gpu() -> Check:
    if os.environ.get("CUDA_VISIBLE_DEVICES") == "":
        return Check("GPU", "note", "CUDA_VISIBLE_DEVICES hides all", "Unset it to use them.")
    if not any(Path("/dev").glob("nvidia[0-9]*")):
        return Check("GPU", "note", "none, so jobs run on the CPU", "On a cluster, run `doctor` on a node with GPUs.")
    if torch.version.cuda is None:
        return Check("GPU", "failed", "this torch is built for CPUs only", "Install a CUDA build of torch.")
    advice = "Compare with the CUDA version that `nvidia-smi` shows. Update the driver, or install a torch for it."
    return Check("GPU", "failed", f"torch is built for CUDA {torch.version.cuda}, and cannot use the GPUs", advice)


def check_cache() -> Iterator[Check]:
    folder = cache_folder().absolute()
    existing = next(path for path in (folder, *folder.parents) if path.exists())
    try:
        tempfile.TemporaryFile(dir=existing).close()
    except OSError as error:
        yield Check("cache", "failed", f"{folder}: {error.strerror}", "Set PREFLOOP_CACHE to a folder of your own.")
    else:
        yield Check("cache", "ok", f"{folder}, {shutil.disk_usage(existing).free / GIB:,.0f} GiB free")
