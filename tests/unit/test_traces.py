"""The readers: every quirk on a small made-up file, then damage and fuzzing."""

import codecs
import gzip
import json
import random

import pytest

from made_up import Trace, by_line, hotspot, nsight
from syncprof import SyncprofError
from syncprof.cli import main
from syncprof.importers import import_traces, input_file
from syncprof.reports.terminal import plain


def load(folder, content, name="t.json", **options):
    (folder / name).write_bytes(
        content if isinstance(content, bytes) else content.encode()
    )
    return import_traces([str(folder / name)], **options)[0]


def edited(edit):
    trace = hotspot()
    for event in trace.events:
        edit(event)
    return trace.text()


OLD = {"kernel": "Kernel", "cuda_runtime": "Runtime"}
TEXT = hotspot().text()
QUIRKS = {
    "gzip": gzip.compress(TEXT.encode()),
    "bom and crlf": codecs.BOM_UTF8 + TEXT.replace("\n", "\r\n").encode(),
    "utf-16": TEXT.encode("utf-16"),
    "bare array": json.dumps(hotspot().events),
    "one line": json.dumps(json.loads(TEXT), separators=(",", ":"), sort_keys=True),
    "old categories": edited(lambda e: e.update(cat=OLD.get(e["cat"], e["cat"]))),
    "string ids": edited(lambda e: e.update(tid="stream 7" if e["cat"] == "kernel" else str(e["tid"]))),
    "ids as text": edited(lambda e: e["args"].update({name: str(value) for name, value in e["args"].items()})),
    "ids with a point": edited(lambda e: e["args"].update({name: float(value) for name, value in e["args"].items()})),
    "negative thread": edited(lambda e: e.update(tid=-e["tid"])),
    "external id": edited(lambda e: e["args"].update({"external id": 1, "External id": 2})),
    "epoch": edited(lambda e: e.update(ts=e["ts"] + 1_700_000_000_000_000.25)),
    "base time": hotspot().text(baseTimeNanoseconds=1_700_000_000_000_000_000),
    "rocm": TEXT.replace('"cudaL', '"hipL').replace('"cudaS', '"hipS'),
    "backslashes": TEXT.replace('"name": "kernel"', r'"name": "C:\Users\new\kernel"'),
    "latin-1": TEXT.replace('"name": "kernel"', '"name": "noyau é"').encode("latin-1"),
    "nan": TEXT.replace('"stream": 7', '"stream": 7, "occupancy": nan'),
    "gpu annotation": TEXT.replace("[", '[{"ph": "X", "cat": "gpu_user_annotation", "name": "a", "pid": 0, "tid": 7, "ts": 0, "dur": 99999},', 1),
}  # fmt: skip


@pytest.mark.parametrize("quirk", QUIRKS)
def test_quirk(tmp_path, quirk):
    profile = load(tmp_path, QUIRKS[quirk])
    assert (by_line(profile, "caused_s"), profile.gpu_busy_s, profile.warnings) == (
        {2: 9920, 3: 9},
        0.01,
        [],
    )


def test_work_without_a_launch_and_a_launch_without_work(tmp_path):
    trace = hotspot()
    trace.call("cudaLaunchKernel", 10_100, 10_105)
    trace.correlation = 99
    trace.work(20_000, 21_000)
    profile = trace.profile(tmp_path)
    assert (profile.gpu_busy_s, profile.outside.gpu_s) == (0.011, 0.001)
    assert "1 of 3 launches" in profile.warnings[0].message


def test_python_frames_prefer_the_users_and_source_is_found(tmp_path):
    trace = hotspot()
    trace.events = [
        event for event in trace.events if event["cat"] != "user_annotation"
    ]
    trace.add("python_function", "/cluster/job/model.py(1): forward", 0, 50)
    trace.add("python_function", "torch/nn/modules/linear.py(116): forward", 5, 40)
    trace.add("python_function", "/cluster/job/model.py(4): log", 90, 11_000)
    trace.add(
        "python_function", "/env/site-packages/metrics/mean.py(9): compute", 95, 10_900
    )
    (tmp_path / "job").mkdir()
    (tmp_path / "job/model.py").write_text(
        "def forward():\n    a @ b\n\ndef log():\n    mean()\n"
    )
    profile = load(tmp_path, trace.text(), source_folders=[str(tmp_path)])
    assert (profile.attribution, by_line(profile, "caused_s")) == (
        "Python functions",
        {1: 9920, 4: 9},
    )
    assert profile.syncs[0].site.file.endswith("mean.py")
    assert profile.functions[0].source == "def forward():\n    a @ b\n"


def test_exact_lines_from_call_stacks(tmp_path):
    trace = hotspot()
    trace.events = [
        event for event in trace.events if event["cat"] != "user_annotation"
    ]
    trace.add(
        "Operator",
        "aten::mm",
        5,
        20,
        **{
            "Call stack": "torch/nn/functional.py(1): linear;a.py(12): step;a.py(30): <module>"
        },
    )
    trace.add(
        "Operator",
        "aten::item",
        90,
        10_040,
        **{"Call stack": "a.py(13): step;a.py(30): <module>"},
    )
    assert by_line(trace.profile(tmp_path), "caused_s") == {12: 9920, 13: 9, 30: 9929}


def test_nsight_export_by_line(tmp_path):
    profile = load(
        tmp_path, gzip.compress(nsight(tmp_path / "n.sqlite")), "n.sqlite.gz"
    )
    assert by_line(profile, "caused_s").items() >= {2: 9920, 3: 9}.items()
    # Each process is a rank.
    assert [rank.gpu_busy_s for rank in profile.ranks] == [
        0.01,
        0.001,
    ]


@pytest.mark.parametrize(
    "table",
    ["StringIds", "NVTX", "CUPTI_ACTIVITY_KIND_RUNTIME", "CUPTI_ACTIVITY_KIND_KERNEL"],
)
def test_nsight_tables_may_be_missing(tmp_path, table):
    profile = load(tmp_path, nsight(tmp_path / "n.sqlite", table), "other.sqlite")
    assert sum(part.gpu_busy_s for part in profile.ranks or [profile]) == (
        0.001 if "KERNEL" in table else 0.011
    )


def long_trace():
    trace = Trace()
    for n in range(300):
        trace.launch(
            2,
            100 * n + 10,
            100 * n + 20,
            100 * n + 70,
            name='a"}, {"ph": "[' if n % 7 else "b",
        )
    return trace.text().encode()


def test_blocks_may_end_anywhere(tmp_path, monkeypatch):
    for size in (401, 1024, 5003):
        monkeypatch.setattr(input_file, "BLOCK", size)
        profile = load(tmp_path, long_trace())
        assert (profile.gpu_busy_s, profile.warnings) == (pytest.approx(0.015), [])


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_a_file_cut_short_gives_what_it_holds(tmp_path, pack):
    whole = pack(long_trace())
    for cut in range(len(whole) // 2, len(whole) // 2 + 240, 7):
        profile = load(tmp_path, whole[:cut])
        assert 0.002 < profile.gpu_busy_s < 0.012
        assert "trace-truncated" in {notice.code for notice in profile.warnings}


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.json", b"", "is empty"),
        ("a.json", b'{"model": 1}', "no traceEvents"),
        ("a.json", b'{"traceEvents": []}', "holds no"),
        ("a.json", b"[1, 2]", "damaged"),
        ("a.json", b'{"format": "syncprof"}', "syncprof report"),
        pytest.param(
            "a.json", b'[{"args": {"a": ' + b"[" * 3_000_000, "nests deeper", id="deep"
        ),
        ("a.json", TEXT.replace('"dur"', "dur", 1).encode(), "damaged"),
        ("a.nsys-rep", b"NVIDIA Tegra Profiler Report", "nsys export"),
        ("a.sqlite", b"SQLite format 3\0" + b"x" * 5000, "damaged"),
        ("a.json.gz", b"\x1f\x8b" + b"x" * 100, "gzip"),
        (
            "a.json.gz",
            gzip.compress(b'{"traceEvents": [' + b" " * (40 << 20)),
            "expands more than",
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_input_names_the_file_and_leaves_the_output(
    tmp_path, capsys, name, content, cause
):
    (tmp_path / name).write_bytes(content)
    (tmp_path / "out.json").write_text("earlier")
    assert main(["import", str(tmp_path / name), "-o", str(tmp_path / "out.json")]) == 2
    error = capsys.readouterr().err
    assert name in error
    assert cause in error
    assert (tmp_path / "out.json").read_text() == "earlier"


def survives(folder, content):
    try:
        profile = load(folder, content)
    except SyncprofError as error:
        return "t.json" in str(error)
    return bool(plain(profile, details=True)) and all(
        line.adjusted_s >= 0 for _, line in profile.all_lines()
    )


@pytest.mark.parametrize("seed", range(40))
def test_fuzzed_bytes(tmp_path, seed):
    generator = random.Random(seed)
    for original in (TEXT.encode(), nsight(tmp_path / "n.sqlite")):
        content = bytearray(original)
        for _ in range(generator.randrange(1, 6)):
            at = generator.choice([n for n, byte in enumerate(content) if byte])
            content[at : at + 1] = bytes(
                [generator.choice([*b'0"{[,-e9', generator.randrange(256)])]
            )
        assert survives(tmp_path, bytes(content))


@pytest.mark.parametrize("seed", range(150))
def test_fuzzed_fields(tmp_path, seed):
    generator = random.Random(seed)
    trace = hotspot()
    trace.add("python_function", "a.py(1): f", 0, 500, CallFrom="a.py:1")
    trace.add(
        "cpu_op",
        "aten::mm",
        5,
        20,
        **{"Sequence number": 1, "Call stack": "a.py(2): f"},
    )
    trace.add("user_annotation", "ProfilerStep#1", 0, 11_000)
    trace.launch(
        4, 30, 10_030, 10_050, stream=9, name="Memcpy DtoH", category="gpu_memcpy"
    )
    trace.sync(5, 10_040, 10_060, stream=9)
    for _ in range(generator.randrange(1, 8)):
        event = generator.choice(trace.events)
        holder = (
            event["args"]
            if isinstance(event["args"], dict)
            and event["args"]
            and generator.random() < 0.4
            else event
        )
        holder[generator.choice(list(holder))] = generator.choice(
            [None, -1, 0, 2**40, 2**70, 1e300, -5.5, "", "x", [], {}, True]
        )
    assert survives(tmp_path, trace.text())
