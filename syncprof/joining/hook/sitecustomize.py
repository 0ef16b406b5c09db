"""Python runs this at start-up in the children of `syncprof run`, which puts its folder on PYTHONPATH.

Any Python may meet it, 2.7 too, so its syntax is plain. It leaves the path as it would have been.
"""

import os
import sys


def _say(door, words):
    # type: (str, bytes) -> None
    import _socket

    connection = _socket.socket(_socket.AF_UNIX, _socket.SOCK_SEQPACKET)
    try:
        connection.settimeout(1)
        connection.connect("\0" + door)
        connection.send(words, 0x4000)  # MSG_NOSIGNAL
    except EnvironmentError:
        pass  # the report has been made
    finally:
        connection.close()


def _import_package(folder):
    # type: (str) -> None
    """The run's own copy, whether or not this Python has one."""
    from importlib.util import module_from_spec, spec_from_file_location

    spec = spec_from_file_location("syncprof", os.path.join(folder, "__init__.py"))
    assert spec and spec.loader
    sys.modules["syncprof"] = module_from_spec(spec)
    spec.loader.exec_module(sys.modules["syncprof"])


def _join(folder):
    # type: (str) -> None
    import zlib

    door, interpreter = (os.environ.get("SYNCPROF_JOB", "") + " ").split(" ")[:2]
    own = "%x" % zlib.crc32(repr((sys.version, getattr(sys, "abiflags", ""))).encode())
    script = "".join(getattr(sys, "argv", [])[:1])
    if interpreter == own:
        if door:
            _say(door, b"hello")
        _import_package(os.path.dirname(os.path.dirname(folder)))
        __import__("syncprof.joining.child", fromlist=["wait"]).wait()
    elif door and script.endswith(".py") and "-packages" not in script:
        _say(door, b"foreign " + os.path.basename(script).encode("ascii", "replace"))


def _main():
    # type: () -> None
    folder = os.path.dirname(os.path.abspath(__file__))
    sys.path[:] = [entry for entry in sys.path if entry != folder]
    sys.path_importer_cache.pop(folder, None)
    ours = sys.modules.pop(__name__)
    try:
        __import__(__name__)  # the one that this hides
    except ImportError as error:
        if getattr(error, "name", __name__) != __name__:
            raise
        sys.modules[__name__] = ours
    finally:
        try:
            _join(folder)
        except Exception as error:
            if sys.stderr:
                sys.stderr.write("syncprof: warning [internal-error]: a child is not followed: %r\n" % (error,))


if __name__ == "sitecustomize":
    _main()
