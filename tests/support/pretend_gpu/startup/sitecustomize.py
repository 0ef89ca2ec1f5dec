"""Switches the pretend GPU on when torch is imported. Python runs this file at each start while it is on the path."""

import sys
from importlib.machinery import PathFinder, SourceFileLoader


class TorchLoader(SourceFileLoader):
    def exec_module(self, module):
        from pretend_gpu import shim

        shim.library()  # torch looks for CUDA once, while it is imported.
        super().exec_module(module)

        from pretend_gpu.install import install

        install()


class TorchFinder:
    @staticmethod
    def find_spec(name, path=None, target=None):
        if name != "torch":
            return None
        spec = PathFinder.find_spec(name, path)
        spec.loader = TorchLoader(name, spec.origin)
        return spec


sys.meta_path.insert(0, TorchFinder)
