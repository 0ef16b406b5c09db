"""A real local Ray, on loopback."""

import pytest

import syncprof
from support import EXAMPLES, LOOPBACK, python, write

SETTINGS = LOOPBACK | {"RAY_USAGE_STATS_ENABLED": "0"}
RAY = """
import time, ray, syncprof
ray.init(num_cpus=3, include_dashboard=False, _node_ip_address="127.0.0.1")

@ray.remote
@syncprof(output="p.json")
def task():
    time.sleep(0.05)  # task

@ray.remote
class Actor:
    @syncprof
    def call(self):
        return 1  # actor

actor = Actor.remote()
ray.get([task.remote(), *(actor.call.remote() for _ in range(400))])
"""


@pytest.mark.parametrize("ending", ["", "ray.shutdown()"])
def test_ray_tasks_and_actors_reach_the_driver(tmp_path, ending):
    run = python(tmp_path, write(tmp_path, RAY + ending), **SETTINGS)
    hits = {
        f.name: f.lines[0].hits
        for path in tmp_path.glob("p.rank*.json")
        for f in syncprof.load(path).functions
    }
    assert hits == {"task": 1, "Actor.call": 400}
    assert len(run.profile["ranks"]) == 2
    assert not run.profile["stragglers"]
    assert run.line("# task")["ranks"]["most_s"] >= 0.05


def test_ray_train(tmp_path):
    python(
        tmp_path,
        EXAMPLES / "ray_train.py",
        **SETTINGS,
        HOME=str(tmp_path),
        CUDA_VISIBLE_DEVICES="",
    )
    profile = syncprof.load(tmp_path / "ray.json")
    assert [rank.rank for rank in profile.ranks] == [0, 1]
    assert profile.step_count == 20
