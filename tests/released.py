"""The names that a program may use, read from source.

A release is recorded once, from a checkout of it:

python tests/released.py CHECKOUT > tests/fixtures/released-COMMIT.json
"""

import ast
import json
import re
import subprocess
import sys
from pathlib import Path

MODULES = ("__init__.py", "errors.py", "profile.py", "integrations/*.py")
COMMANDS = ("run", "report", "import", "diff", "check", "doctor")


def _parameters(node):
    """In order, with `=` after those that may be left out."""
    if isinstance(node, ast.ClassDef):
        fields = [item for item in node.body if isinstance(item, ast.AnnAssign)]
        return [item.target.id + "=" * bool(item.value) for item in fields]
    spec = node.args
    names = [argument.arg for argument in spec.posonlyargs + spec.args]
    required = len(names) - len(spec.defaults)
    keywords = [
        f"*{argument.arg}" + "=" * bool(default)
        for argument, default in zip(spec.kwonlyargs, spec.kw_defaults)
    ]
    return (
        [name + "=" * (at >= required) for at, name in enumerate(names)]
        + keywords
        + ["**="] * bool(spec.kwarg)
    )


def _definitions(body, prefix):
    for node in body:
        if isinstance(node, ast.FunctionDef | ast.ClassDef) and (
            node.name[0] != "_" or node.name == "__init__"
        ):
            yield f"{prefix}.{node.name}", _parameters(node)
            if isinstance(node, ast.ClassDef):
                yield from _definitions(node.body, f"{prefix}.{node.name}")


def surface(checkout):
    package = Path(checkout, "syncprof")
    names = {}
    flags = {}
    for path in sorted(path for pattern in MODULES for path in package.glob(pattern)):
        names |= _definitions(
            ast.parse(path.read_text()).body,
            ".".join(path.relative_to(package).with_suffix("").parts),
        )
    for command in COMMANDS:
        text = subprocess.check_output(
            [sys.executable, "-m", "syncprof", command, "--help"],
            cwd=checkout,
            text=True,
        )
        flags[command] = sorted(
            set(re.findall(r"(?:^  |, )(--?[a-z][a-z-]*)", text, re.M))
        )
    source = "".join(path.read_text() for path in package.rglob("*.py"))
    codes = re.findall(
        r"^\| `([a-z-]+)` \|", Path(checkout, "docs/warnings.md").read_text(), re.M
    )
    variables = sorted(set(re.findall(r'"(SYNCPROF(?:_[A-Z_]+)?)"', source)))
    return {"names": names, "flags": flags, "variables": variables, "warnings": codes}


if __name__ == "__main__":
    lines = [
        f"{json.dumps(part)}: {json.dumps(content)}"
        for part, content in surface(sys.argv[1]).items()
    ]
    print("{\n" + ",\n".join(lines).replace("], ", "],\n ") + "\n}")
