"""Installs the simulated card in each process that imports the engine's weight loader.

Waiting for that import keeps torch out of the processes that the product keeps it out of.
"""

import os
import sys
from importlib.machinery import PathFinder


class _AfterLoaderImport:
    @staticmethod
    def find_spec(name, path=None, target=None):
        if name != "daybreak_engine.weights.loader":
            return None
        spec = PathFinder.find_spec(name, path)
        execute = spec.loader.exec_module

        def execute_and_install(module):
            execute(module)
            from testkit.simulated_card.backend import install

            is_rank = "daybreak_engine.executor.rank" in sys.orig_argv
            install(os.environ["SIMULATED_CARD"], int(sys.argv[1]) if is_rank else None)

        spec.loader.exec_module = execute_and_install
        return spec


sys.meta_path.insert(0, _AfterLoaderImport)
