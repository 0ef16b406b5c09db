"""What `syncprof attach` has an unprepared job run, through sys.remote_exec.

It is no temporary file, since a job that is stuck runs it late, when nobody is asking any more.
"""


def _main() -> None:
    import os
    import sys

    folder = os.path.dirname(_main.__code__.co_filename)
    with open("/proc/net/unix", "rb") as sockets:
        if f"@syncprof-attach-{os.geteuid()}-{os.getpid()}\n".encode() not in sockets.read():
            return
    if "syncprof" not in sys.modules:
        with open(path := os.path.join(folder, "hook", "sitecustomize.py"), "rb") as file:
            exec(compile(file.read(), path, "exec"), hook := {"__name__": "hook"})
        hook["_import_package"](os.path.dirname(folder))  # type: ignore[operator]
    sys.modules["syncprof"]._ours("joining.standby").answer()


if globals().get("__name__") != "syncprof.joining.remote":
    _main()
