"""What `syncprof attach` has an unprepared job run, through sys.remote_exec.

It is not told its own path.

It is no temporary file, since a job that is stuck runs it late, when nobody is asking
any more.
"""


def _package_folder() -> str:
    """Return the package's folder from the `attach` that is waiting for this process,
    if there is one.
    """
    import _socket
    import os
    import sys

    connection = _socket.socket(_socket.AF_UNIX, _socket.SOCK_SEQPACKET)
    try:
        connection.settimeout(1)
        connection.connect(f"\0syncprof-attach-{os.geteuid()}-{os.getpid()}")
        user = int.from_bytes(
            connection.getsockopt(_socket.SOL_SOCKET, _socket.SO_PEERCRED, 12)[4:8],
            sys.byteorder,
        )
        if user != os.geteuid():
            return ""
        connection.send(b"where", _socket.MSG_NOSIGNAL)
        return os.fsdecode(connection.recv(1 << 16))
    except OSError:
        return ""
    finally:
        connection.close()


def _main() -> None:
    import sys

    folder = _package_folder()
    if not folder:
        return
    if "syncprof" not in sys.modules:
        path = f"{folder}multiprocess/hook/startup.py"
        hook: dict = {"__name__": "hook"}
        with open(path, "rb") as file:
            exec(compile(file.read(), path, "exec"), hook)
        hook["import_package"](folder)
    sys.modules["syncprof"]._ours("multiprocess.standby").answer()


if globals().get("__name__") != "syncprof.multiprocess.remote_exec":
    _main()
