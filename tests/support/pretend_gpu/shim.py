"""Builds and loads `shim.cpp`. It does not import torch, which must come after it."""

import ctypes
import hashlib
import os
import subprocess
from functools import cache

from . import FOLDER, torch_folder

CPU = -1  # In place of a device's index.


@cache
def library():
    loaded = ctypes.PyDLL(str(_built()))
    for function in (loaded.relabel_tensor, loaded.relabel_storage, loaded.relabel_generator):
        function.argtypes, function.restype = [ctypes.c_void_p, ctypes.c_int], None
    return loaded


def _built():
    """The library's file. It is compiled once for each version of the source and of torch."""
    source, torch = FOLDER / "shim.cpp", torch_folder()
    version = hashlib.sha256(
        source.read_bytes() + (torch / "version.py").read_bytes() + bytes(torch.resolve())
    ).hexdigest()[:16]
    target = FOLDER / "__pycache__" / f"shim-{version}.so"
    if not target.exists():
        target.parent.mkdir(exist_ok=True)
        unfinished = target.with_suffix(f".{os.getpid()}")  # Several processes may build at once.
        command = ["g++", "-std=c++20", "-shared", "-fPIC", source, "-o", unfinished, f"-I{torch}/include"]
        command += [f"-L{torch}/lib", f"-Wl,-rpath,{torch}/lib", "-Wl,--no-as-needed", "-ltorch_cpu", "-lc10"]
        subprocess.run(command, check=True)
        unfinished.replace(target)
    return target
