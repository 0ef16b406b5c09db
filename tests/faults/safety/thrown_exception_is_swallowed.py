"""Under `syncprof run`, a worker gets the exception that a watchdog throws into it."""
import ctypes
import threading
import time


def work():
    try:
        while True:
            eval(compile("1 + 1", __file__, "eval"))
    except RuntimeError:
        pass


for attempt in range(50):
    worker = threading.Thread(target=work, daemon=True)
    worker.start()
    time.sleep(0.02)
    ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(worker.ident), ctypes.py_object(RuntimeError))
    worker.join(1)
    assert not worker.is_alive(), f"worker {attempt + 1} never got its exception"
print("ok")
