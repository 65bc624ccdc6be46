"""How a run with several processes asks for its GPUs, and what it makes of those that it gets."""

import warnings

import pytest

from dpkfc.errors import UsageError
from dpkfc.experiment.runs.group import Seat, check_seats
from dpkfc.experiment.sweep.slurm import slurm


@pytest.mark.parametrize(("tasks", "asked"), [(1, (None, 1)), (4, (4, None))])
def test_several_tasks_get_their_gpus_by_the_node(tasks, asked):
    found = slurm(gpus_per_task=1, tasks_per_node=tasks).parameters
    assert (found["gpus_per_node"], found["gpus_per_task"]) == asked


@pytest.mark.parametrize(
    "request_", [{"gpus_per_node": 2}, {"gres": "gpu:a100:2"}, {"gres": "gpu,gpu:v100,tmp:9"}]
)
def test_more_tasks_than_gpus_are_refused_before_the_queue(request_):
    assert slurm(tasks_per_node=2, **request_).parameters["ntasks_per_node"] == 2
    with pytest.raises(UsageError, match="asks for 2 a node"):
        slurm(tasks_per_node=3, **request_)


def test_two_processes_on_one_gpu_are_refused():
    with pytest.raises(UsageError, match="3 processes on b share 2 GPUs"):
        check_seats([Seat("a", "w", 1), Seat("b", "x", 2), Seat("b", "y", 2), Seat("b", "x", 2)])


def test_gpus_that_are_hidden_from_each_other_are_named():
    with warnings.catch_warnings(action="error"):
        check_seats([Seat("a", "w", 1), Seat("b", "x", 2), Seat("b", "y", 2)])
    with pytest.warns(UserWarning, match="--gpu-bind=none"):
        check_seats([Seat("a", "x", 1), Seat("a", "y", 1)])
