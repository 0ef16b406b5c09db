"""`import --source` does not show a file that has only its name in common with the trace's."""
import json, pathlib, subprocess, sys, tempfile
import syncprof

folder = pathlib.Path(tempfile.mkdtemp())
(folder / "utils.py").write_text("def save_checkpoint(model):\n    return model.unrelated()\n")
call = {"ph": "X", "cat": "python_function", "name": "vendor/tokenize/utils.py(1): encode", "pid": 1, "tid": 1}
operator = {"ph": "X", "cat": "cpu_op", "name": "aten::add", "pid": 1, "tid": 1}
events = [event | {"ts": 1000 * n + inset, "dur": 900 - 2 * inset} for n in range(9) for event, inset in ((call, 0), (operator, 9))]
(folder / "t.json").write_text(json.dumps({"traceEvents": events}))
command = [sys.executable, "-m", "syncprof", "import", "t.json", "--source", ".", "-o", "p.json"]
subprocess.run(command, cwd=folder, check=True)
profile = syncprof.load(folder / "p.json")
assert not any("save_checkpoint" in f.source for f in profile.functions), [(f.file, f.name, f.source) for f in profile.functions]
