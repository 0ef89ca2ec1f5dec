import gc
import inspect
import logging
import os
import shutil
import socket
from pathlib import Path

import cluster
import pretend_gpu
import pytest
import rank_pool
import tiny
from hypothesis import settings
from pretend_gpu.server import Server

from prefloop.launch.recipes import load_recipe
from prefloop.launch.runner import run_job

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("seeded")


@pytest.fixture(autouse=True, scope="module")
def _what_is_imported_is_frozen():
    """Each job collects garbage, and would walk all of the libraries that have been imported by then."""
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True)
def _plots_are_built_but_not_drawn(request, monkeypatch):
    """Drawing takes a third of a tiny job's time. Tests marked `drawn` do it, and all do under `make test-all`."""
    if request.config.option.markexpr and not request.node.get_closest_marker("drawn"):
        monkeypatch.setattr("prefloop.eval.pages.plots.as_image", lambda figure, form: b"")


@pytest.fixture(autouse=True)
def _in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PREFLOOP_CACHE", str(tmp_path / ".cache"))
    monkeypatch.setattr(logging.getLogger("prefloop"), "handlers", [])  # The command adds one for this test's stream.


@pytest.fixture(scope="session")
def policy(tmp_path_factory):
    return tiny.save(tmp_path_factory.mktemp("policy"))


@pytest.fixture(scope="session")
def scorer(tmp_path_factory):
    return tiny.save(tmp_path_factory.mktemp("scorer"), scorer=True)


@pytest.fixture(scope="session")
def preferences(tmp_path_factory):
    return tiny.write_rows(tmp_path_factory.mktemp("data") / "preferences.jsonl", tiny.preference_rows())


@pytest.fixture
def real_data():
    folder = Path(__file__).parents[2] / "shared" / "data"
    if not folder.is_dir():
        pytest.skip("The samples of public data sets are not beside this checkout.")
    return folder


@pytest.fixture
def run():
    """Runs a recipe in this process: run("dpo", "beta=0.1", model=folder)."""

    def run(recipe, *arguments, **keys):
        return run_job(load_recipe(recipe, *arguments, *(f"{key}={value}" for key, value in keys.items())))

    return run


@pytest.fixture(scope="session")
def on_two_ranks(tmp_path_factory):
    """As `run`, on two ranks that torchrun has started. They stay for the next job, which saves their start-up."""
    with rank_pool.Pool(tmp_path_factory.mktemp("ranks"), 2) as pool:
        yield pool.run


@pytest.fixture(scope="session")
def gpu():
    """Calls functions on the pretend GPU: gpu.call(function, ...), or gpu.call_on_ranks(2, function, ...)."""
    if reason := pretend_gpu.why_unavailable():
        pytest.skip(reason)
    with Server() as server:
        yield server


@pytest.fixture(scope="module")
def slurm():
    if os.geteuid() or not all(map(shutil.which, ("slurmctld", "slurmd", "sbatch", "munged"))):
        pytest.skip("Needs root, and Debian's slurmctld, slurmd, slurm-client and munge.")
    if not socket.gethostbyname(socket.gethostname()).startswith("127."):
        pytest.skip("Slurm would listen beyond loopback.")
    with cluster.slurm():
        yield ["launch=slurm", "launch.sbatch.gpus-per-node=null", "launch.sbatch.cpus-per-task=2"]


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem):
    """Runs the body of a test that is marked `on_gpu` on the pretend GPU, with `ranks=2` on each of two ranks."""
    if not (marker := pyfuncitem.get_closest_marker("on_gpu")):
        return None
    test = pyfuncitem.function
    arguments = {name: pyfuncitem.funcargs[name] for name in inspect.signature(test).parameters}
    pyfuncitem._request.getfixturevalue("gpu").call_on_ranks(marker.kwargs.get("ranks"), test, **arguments)
    return True


@pytest.fixture
def function_reward(tmp_path):
    """The arguments for a reward that gives each response `r` the value of a Python expression."""

    def arguments(expression):
        source = f"def reward(prompt, responses, meta):\n    return [{expression} for r in responses]\n"
        (tmp_path / "reward.py").write_text(source, encoding="utf-8")
        return "reward=function", f"reward.target={tmp_path / 'reward.py'}:reward"

    return arguments
