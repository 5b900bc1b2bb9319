"""Is this training script right? The audit finds its bug, and passes the fix."""

import difflib
import sys
from pathlib import Path

import funcgrad

SCRIPTS = Path(__file__).with_name("scripts")


def audited(name):
    print(f"\n$ funcgrad audit -- python {name}\n")
    report = funcgrad.audit([sys.executable, SCRIPTS / name])
    print(report, end="\n\n")
    return report


def main():
    wrong = audited("train.py")
    codes = (
        (SCRIPTS / name).read_text().splitlines()[1:] for name in ("train.py", "train_fixed.py")
    )
    print(*difflib.unified_diff(*codes, "train.py", "train_fixed.py", n=1, lineterm=""), sep="\n")
    return wrong, audited("train_fixed.py")


if __name__ == "__main__":
    main()
