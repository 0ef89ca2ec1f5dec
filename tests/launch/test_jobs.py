"""Which job a config runs."""

import sys
from types import ModuleType

import pytest

from prefloop.core.config import JobConfig, PaidJobConfig
from prefloop.core.errors import UserError
from prefloop.core.job import MODULES, job_of, load_job
from prefloop.eval.inspection import InspectConfig
from prefloop.launch.recipes import load_recipe
from prefloop.launch.runner import run_job
from prefloop.train.engine.config import TrainConfig

COUNTING_JOB = """
from prefloop.core.job import Job
from prefloop.train.rm import RmConfig

class CountConfig(RmConfig):
    times: int = 1

JOB = Job("count", CountConfig, lambda config, run, evaluations: {"counted": config.times * len(config.data.read())})
"""


@pytest.fixture
def counting(monkeypatch):
    """The module of a job whose config extends that of `rm`."""
    module = ModuleType("prefloop.counting")
    monkeypatch.setitem(sys.modules, module.__name__, module)
    monkeypatch.setitem(MODULES, "count", "counting")
    exec(COUNTING_JOB, module.__dict__)
    return module


@pytest.mark.parametrize("name", MODULES)
def test_a_record_agrees_with_its_config(name):
    job = load_job(name)
    assert job.name == name and job_of(job.config.__new__(job.config)) is job
    assert job.config.trains == issubclass(job.config, TrainConfig) == bool(job.plan)
    assert issubclass(job.config, PaidJobConfig) == bool(job.forecast)


def test_a_config_that_extends_another_jobs_runs_the_job_that_declares_it(counting, policy, preferences):
    result = run_job(counting.CountConfig(model=policy, data=preferences, times=3))
    assert (result.job, result.summary) == ("count", {"counted": 24})
    assert not (result.folder / "model").exists()
    assert run_job(load_recipe(str(result.folder / "config.yaml"))) == result
    with pytest.raises(UserError, match="dry_run: `count` has no dry run"):
        run_job(counting.CountConfig(model=policy, data=preferences, dry_run=True))


def test_a_job_that_is_not_listed_is_refused_and_not_taken_for_its_parent(counting, monkeypatch):
    monkeypatch.delitem(MODULES, "count")
    with pytest.raises(UserError, match="`count` is not listed"):
        run_job(counting.CountConfig(model="m", data="d"))


def test_a_plain_subclass_runs_the_nearest_job_whatever_its_name(counting, policy, preferences):
    class Doubled(counting.CountConfig):
        times: int = 2

    class RmConfig(InspectConfig):
        pass

    assert run_job(Doubled(model=policy, data=preferences)).summary == {"counted": 16}
    assert run_job(RmConfig(data=preferences)).job == "inspect"
    with pytest.raises(UserError, match="JobConfig is no job's config"):
        run_job(JobConfig())
