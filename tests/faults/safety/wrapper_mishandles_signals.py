"""A command gets the same signals, and gives the same status, as it does unprofiled."""
import os
import signal
import subprocess
import sys
import time

JOB = """import signal, time
signal.signal(signal.SIGUSR1, lambda *_: print("checkpoint", flush=True))
signal.signal(signal.SIGINT, lambda *_: print("interrupted", flush=True))
print(flush=True)
for _ in range(1000): time.sleep(0.001)
print("ran to the end")"""


def outcome(front, send, number):
    job = subprocess.Popen([*front, sys.executable, "-c", JOB], stdout=subprocess.PIPE, start_new_session=True)
    job.stdout.readline()
    time.sleep(0.2)
    send(job.pid, number)
    return job.stdout.read(), job.wait()


failed = False
for send, number in (os.killpg, signal.SIGUSR1), (os.kill, signal.SIGINT), (os.kill, signal.SIGKILL), (os.kill, signal.SIGTERM):
    alone, profiled = (outcome(front, send, number) for front in ([], [sys.executable, "-m", "syncprof", "run", "-q"]))
    print(number.name, "alone:", alone, "profiled:", profiled)
    failed |= alone != profiled
raise SystemExit(failed)
