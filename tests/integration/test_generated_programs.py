"""Seeded programs print and end the same, bare and profiled, and both recorders count
them alike.
"""

import random
import textwrap

import pytest

from support import cli, python, write

PRELUDE = """
import asyncio, contextlib, gc, os, signal, sys, threading, weakref
if os.environ["PROFILED"]:
    from syncprof import syncprof
    def block(): return syncprof(quiet=True)
else:
    block = contextlib.nullcontext
def say(*words): os.write(1, (" ".join(map(str, words)) + "\\n").encode())
class Alarm(Exception): pass
class Thing: pass
def ring(number, frame): raise Alarm
signal.signal(signal.SIGUSR1, ring)
def is_main(): return threading.current_thread() is threading.main_thread()
"""
# Each calls the next function where it says CALL.
SHAPES = [
    "for n in range(2):\n    say(n, CALL)",
    "with block():\n    say(CALL)",
    "try:\n    say(CALL)\n    raise KeyError(1)\nexcept KeyError as error:\n    say(error.__traceback__.tb_lineno)\nfinally:\n    say('finally')",
    "def made():\n    try:\n        say((yield CALL))\n        yield 2\n    finally:\n        say('closed')\nit = made()\nnext(it), it.send(5)\ndel it",
    "def made():\n    try:\n        yield 1\n    except ValueError:\n        yield CALL\nit = made()\nnext(it), say(it.throw(ValueError()))",
    "thread = threading.Thread(target=lambda: say(CALL))\nthread.start(), thread.join()",
    "try:\n    with block():\n        CALL\n        is_main() and signal.raise_signal(signal.SIGUSR1)\n        say('not raised')\nexcept Alarm:\n    say('alarm')",
    "if not is_main():\n    return 0\nchild = os.fork()\nif not child:\n    say('child', CALL), os._exit(7)\nsay(os.waitpid(child, 0)[1])",
    "async def task():\n    await asyncio.sleep(0)\n    return 3\nsay(asyncio.run(task()), CALL)",
    "thing = Thing()\nalive = weakref.ref(thing)\nCALL\ndel thing\nsay(alive() is None)",
    "say([CALL for _ in 'a'], sum(n for n in range(5)), sorted(locals()))",
]
ENDINGS = ["", "sys.exit(3)", "raise ValueError('the end')", "sys.exit('message')"]


def generated(seed):
    chance = random.Random(seed)
    source = PRELUDE + "def f0(): return 1\n"
    for number in range(1, 13):
        body = chance.choice(SHAPES).replace(
            "CALL", f"f{chance.randrange(max(number - 4, 0), number)}()"
        )
        source += (
            f"def f{number}():\n{textwrap.indent(body, '    ')}\n    return {number}\n"
        )
    return source + "f12(), f11(), f10()\n" + chance.choice(ENDINGS)


@pytest.mark.parametrize("seed", range(12))
def test_same_output_and_status(tmp_path, seed):
    program = write(tmp_path, generated(seed))
    recorder = ("c", "c", "python")[seed % 3]
    how = {"status": None, "PYTHONWARNINGS": "ignore", "SYNCPROF_RECORDER": recorder}
    bare = python(tmp_path, program, PROFILED="", **how).done
    assert bare.stdout
    in_blocks = python(tmp_path, program, PROFILED="1", **how).done
    as_a_whole = cli(
        tmp_path, "run", "-q", program, PROFILED="1" * (seed % 2), **how
    ).done
    for done in (in_blocks, as_a_whole):
        own = [
            line
            for line in done.stderr.splitlines()
            if not line.startswith("syncprof: saved")
        ]
        assert (done.stdout, done.returncode, own) == (
            bare.stdout,
            bare.returncode,
            bare.stderr.splitlines(),
        )


# Prints the recorder's tree: the hits of each path of lines, for each block and for
# none.
DUMP_TREE = """
from syncprof.ipc import layout
from syncprof.runtime.controller import controller
words = memoryview(controller.instruments.client.shared.counters()).cast("q")
nodes = [words[at : at + layout.NODE_WORDS] for at in range(0, len(words), layout.NODE_WORDS)]
def path(node):
    name = controller.instruments.selection.scopes[node[layout.CODE]].name
    outer = path(nodes[node[layout.PARENT]]) if node[layout.PARENT] > 0 else []
    return [*outer, (name, node[layout.LINE], node[layout.OWNER])]
for row in sorted((path(node), node[layout.HITS]) for node in nodes[1:] if node[layout.HITS]):
    print("node", *row)
"""


def counted_by(recorder, folder, program):
    flags = "-p", program, "-o", "p.json"
    how = {"PROFILED": "1", "PYTHONWARNINGS": "ignore", "SYNCPROF_RECORDER": recorder}
    result = cli(folder, "run", "-q", *flags, program, **how)
    assert result.profile["environment"]["recorder"] == recorder
    nodes = [
        line for line in result.done.stdout.splitlines() if line.startswith("node")
    ]
    return nodes, result.profile["warnings"]


@pytest.mark.parametrize("seed", range(12))
def test_the_c_recorder_and_the_python_one_build_the_same_tree(tmp_path, seed):
    source = generated(seed).rpartition("\n")[0]
    # Python 3.10 drops the last reference inside a Python trace function, where nothing
    # is traced.
    program = write(tmp_path, source.replace("del it", "it.close()") + DUMP_TREE)
    nodes, warnings = counted_by("c", tmp_path, program)
    assert len(nodes) > 40
    assert counted_by("python", tmp_path, program) == (nodes, warnings)
