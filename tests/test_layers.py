import ast
from pathlib import Path

import funcgrad

PACKAGE = Path(funcgrad.__file__).parent
BOTTOM = dict.fromkeys(["summation", "state", "report", "ranks", "inputs", "pytorch"], 0)
UPPER = [
    *("gradients", "runs", "rules", "record", "replay", "sources", "auditing", "judge"),
    *("causes", "checks watching", "cli"),
]
LAYERS = {**BOTTOM, **{name: i for i, names in enumerate(UPPER, 1) for name in names.split()}}


def test_imports_point_down():
    upward = []
    for path in PACKAGE.glob("*/**/*.py"):
        level = LAYERS[path.relative_to(PACKAGE).parts[0]]
        for node in ast.walk(ast.parse(path.read_text())):
            parts = (node.module or "").split(".") if isinstance(node, ast.ImportFrom) else []
            if parts[:1] == ["funcgrad"] and parts[1:] and LAYERS[parts[1]] > level:
                upward.append((path.name, node.module))
    assert upward == []
