"""Steps and requests of programs that need no torch, and the gate on them."""

from support import FAULTS, python, run

SERVER = """
import asyncio, time

async def handle():
    time.sleep(0.002)

async def serve():
    for _ in range(20):
        await asyncio.sleep(0.01)
        await handle()

asyncio.run(serve())
"""


def test_steps_of_different_functions_are_not_judged(tmp_path):
    done = python(tmp_path, FAULTS / "steps" / "gate_compares_unlike_steps.py").done
    assert "cannot judge: a step was a call of serve before" in done.stderr


def test_a_server_without_a_model_has_requests_and_idle_time(tmp_path):
    profile = run(tmp_path, SERVER).profile
    request, *_, idle = profile["activities"]
    assert (request["kind"], idle["kind"]) == ("request", "idle")
    assert 19 <= request["count"] <= 22
    assert idle["seconds"] >= 0.18
