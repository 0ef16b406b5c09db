"""The profile file, the text reports, the gates and the merge."""

import codecs
import json
import pickle
import random
from pathlib import Path

import msgspec
import pytest

import syncprof
from made_up import profile_of
from syncprof.cli import main
from syncprof.merge.ranks import merge
from syncprof.options import Files
from syncprof.profile import Kernel, Step, parse
from syncprof.reports.formats import render
from syncprof.runtime.environment import Rank

FIXTURE = Path(__file__).parents[1] / "fixtures" / "version1.json"
STEP = [("y = model(x)", 0.8), ("loss.item()", 0.1), ("accuracy.item()", 0.1)]


def test_a_version_1_profile_opens_whole():
    def holds(ours, saved):
        if isinstance(saved, dict):
            return all(
                key in ours and holds(ours[key], value) for key, value in saved.items()
            )
        return (
            len(ours) == len(saved) and all(map(holds, ours, saved))
            if isinstance(saved, list)
            else ours == saved
        )

    profile = syncprof.load(FIXTURE)
    assert holds(json.loads(profile.to_json()), json.loads(FIXTURE.read_text()))
    report = render(profile, "a.txt").decode()
    assert report.startswith("GPU-bound")
    assert max(map(len, report.splitlines())) <= 80


@pytest.mark.parametrize(
    "save",
    [lambda text: codecs.BOM_UTF8 + text.encode(), lambda text: text.encode("utf-16")],
)
def test_as_people_save_it(save):
    text = json.dumps(
        {**json.loads(FIXTURE.read_text()), "added_later": 1}, indent=2, sort_keys=True
    )
    assert parse(save(text.replace("\n", "\r\n")), "p.json") == syncprof.load(FIXTURE)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "is empty"),
        (b"[1]", "not a syncprof profile"),
        (b'{"traceEvents": []}', "syncprof import"),
        (b'{"format": "syncprof", "version": 2}', "upgrade syncprof"),
        (b'{"format": "syncprof", "version": 1}', "damaged"),
        (b'{"format": "syncprof", "version": 1, "wall', "damaged"),
    ],
)
def test_bad_profiles(content, cause):
    with pytest.raises(syncprof.SyncprofError, match=f"p.json.*{cause}"):
        parse(content, "p.json")


@pytest.mark.parametrize("seed", range(60))
def test_a_fuzzed_profile_is_refused_or_reported(seed):
    generator = random.Random(seed)
    data = json.loads(FIXTURE.read_text())
    for _ in range(6):
        holder = data
        while True:
            key = generator.choice(
                list(holder) if isinstance(holder, dict) else range(len(holder))
            )
            if (
                not isinstance(holder[key], dict | list)
                or not holder[key]
                or generator.random() < 0.1
            ):
                break
            holder = holder[key]
        odd = {
            int: [0, 10**6],
            float: [0.0, -1.0, 1e9],
            str: ["", "<"],
            list: [[]],
        }.get(type(holder[key]), [None])
        holder[key] = generator.choice(odd)
    try:
        profile = parse(json.dumps(data).encode(), "p.json")
    except syncprof.SyncprofError as error:
        assert "p.json" in str(error)
    else:
        assert all(
            render(each, f"a.{kind}", Files(details=True))
            for kind in ("txt", "md", "html")
            for each in (profile, merge([profile]))
        )


def test_users_text_stays_text():
    hostile = "x = '[bold red]\x1b[2J | <img src=x> </script> @all'"
    profile = profile_of([(hostile, 1.0)], file="/a/[blink]\x07.py")
    profile.functions[0].lines[0].kernels = [Kernel(hostile, 1, 1.0)]
    text, markdown, page = (
        render(profile, f"a.{kind}", Files(details=True)).decode()
        for kind in ("txt", "md", "html")
    )
    assert r"[bold red]\x1b[2J" in text
    assert not {"\x1b", "\x07"} & set(text + markdown + page)
    assert "<img" not in markdown + page
    assert r"\|" in markdown
    assert "@all" not in markdown
    assert page.count("</script>") == 2


def test_lprof_holds_either_time():
    profile = profile_of(STEP)
    profile.functions[0].lines[0].wall_s = 0.01
    first_times = [
        next(
            iter(
                pickle.loads(
                    render(profile, "a.lprof", Files(lprof_times=times))
                ).timings.values()
            )
        )[0]
        for times in ("adjusted", "measured")
    ]
    assert first_times == [(2, 10, 800_000_000), (2, 10, 10_000_000)]


def command(folder, capsys, name, *profiles_and_flags):
    arguments = []
    for number, item in enumerate(profiles_and_flags):
        if not isinstance(item, str):
            item.save(path := folder / f"{number}.json")
        arguments.append(item if isinstance(item, str) else str(path))
    return main([name, *arguments]), " ".join("".join(capsys.readouterr()).split())


def test_diff_compares_per_step_and_follows_lines(tmp_path, capsys):
    after = profile_of(
        [
            ("log()", 0.001),
            ("y = model(x, fast=False)", 2.4),
            ("loss.item()", 0.2),
            ("accuracy.item()", 0.2),
        ],
        steps=20,
    )
    status, output = command(
        tmp_path, capsys, "diff", profile_of(STEP), after, "--fail-over", "10%"
    )
    assert status == 1
    assert "40% slower" in output
    assert "80 ms 120 ms train.py:3 (was 2)" in output
    assert (
        command(tmp_path, capsys, "diff", profile_of(STEP), after, "--fail-over", "50")[
            0
        ]
        == 0
    )


def test_diff_says_when_a_wait_only_moved(tmp_path, capsys):
    before = profile_of(STEP, waits=[(3, 0.7, 2)])
    after = profile_of([("y = model(x)", 0.9), STEP[2]], waits=[(3, 0.7, 2)])
    assert (
        "The wait only moved: from train.py:3 to train.py:3"
        in command(tmp_path, capsys, "diff", before, after)[1]
    )


def test_check(tmp_path, capsys):
    profile = profile_of(STEP, waits=[(3, 0.7, 2), (4, 0.0, 2)])
    status, output = command(tmp_path, capsys, "check", profile, "--max-syncs", "1")
    assert status == 1
    assert "train.py:3: 1 read per step loss.item()" in output
    profile.syncs[0].allowed = True
    assert command(tmp_path, capsys, "check", profile, "--max-syncs", "1")[0] == 0
    assert (
        command(
            tmp_path,
            capsys,
            "check",
            msgspec.structs.replace(profile, gpu_mode="off", blocked_s=None),
        )[0]
        == 2
    )


def ranks(delays, world_size=None):
    for rank, delay in enumerate(delays):
        rows = [
            ("load()", 0.2 + delay),
            ("loss.backward()", 0.5 + max(delays) - delay),
            ("work.wait()", max(delays) - delay),
        ]
        profile = profile_of(
            rows,
            rank=rank,
            world_size=world_size or len(delays),
            file=f"/node{rank}/train.py",
        )
        profile.functions[0].lines[1].collective_wait_s = max(delays) - delay
        yield profile


@pytest.mark.parametrize("delays", [[0, 0.5], [0, 0, 0.5, 0]])
def test_the_straggler_is_never_a_line_that_waits(delays):
    merged = merge(ranks(delays))
    assert [(s.rank, s.line, round(s.seconds, 3)) for s in merged.stragglers] == [
        (delays.index(0.5), 2, 0.5)
    ]
    spread = merged.functions[0].lines[0].ranks
    assert (round(spread.least_s, 3), round(spread.most_s, 3), spread.worst_rank) == (
        0.2,
        0.7,
        delays.index(0.5),
    )
    for kind in ("txt", "html", "md"):
        assert (
            f"wait for rank {delays.index(0.5)}"
            in render(parse(merged.to_json(), "merged"), f"a.{kind}").decode()
        )


def test_missing_and_different_ranks_are_reported():
    other = profile_of([("something_else()", 9.0)], rank=2, world_size=5)
    merged = merge([*ranks([0, 0.01], world_size=5), other])
    assert {
        notice.code: notice.message.split(":")[0] for notice in merged.warnings
    } == {
        "ranks-differ": "rank 2",
        "ranks-missing": "ranks 3, 4",
    }
    assert not merged.stragglers
    assert len(merged.functions) == 2


@pytest.mark.parametrize(
    "names",
    [
        ("RANK", "WORLD_SIZE"),
        ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS"),
        ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
    ],
)
def test_rank_from_a_launchers_variables(monkeypatch, names):
    for name, value in zip(names, "38"):
        monkeypatch.setenv(name, value)
    assert (Rank().number, Rank().world_size) == (3, 8)


def test_set_up_does_not_head_the_ranking():
    profile = profile_of([("model = build()", 5.0), *STEP], gpu_busy_s=0.8)
    profile.steps = [Step(0, 5.1, warm_up=True), Step(1, 0.1)]
    profile.functions[0].lines[0].hits = 1
    report = " ".join(render(profile, "a.txt").decode().split())
    assert "Line 3 costs the most (80%)" in report
    assert "5.00 s of it imports and startup" in report


def test_a_listing_leaves_out_the_bodies_of_nested_functions():
    profile = profile_of(
        [("def inner():", 0.1), ("    never_here()", 0), ("inner()", 0.9)]
    )
    del profile.functions[0].lines[1]
    assert all(
        "never_here" not in render(profile, name).decode()
        for name in ("a.txt", "a.html")
    )


def test_ranks_with_no_function_in_common_are_not_peers():
    task = profile_of([("work()", 5.0)], rank=0)
    actor = profile_of([("serve()", 0.1)], rank=1, file="/work/actor.py")
    merged = merge([task, actor])
    assert not merged.stragglers
    assert merged.functions[0].lines[0].adjusted_s == 5.0
