"""Runs the commands of docs/tutorial.md, and checks that they print what the page shows.

    python scripts/check_tutorial.py [--work DIR]

Numbers may differ, as they do between machines. Needs the tensorboard extra, micromamba and curl.
"""

import argparse
import os
import re
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
PAGE = ROOT / "docs" / "tutorial.md"
# The blocks share one shell, whose server must not outlast a failure.
OPENING = "set -euo pipefail\ntrap 'kill $(jobs -p) 2>/dev/null || true' EXIT\n"


def steps_of(page: str) -> list[tuple[str, str]]:
    """Each `sh` block, with the `text` blocks that follow it."""
    steps: list[tuple[str, str]] = []
    for kind, body in re.findall(r"^```(sh|text)\n(.*?)^```$", page, re.MULTILINE | re.DOTALL):
        if kind == "sh":
            steps.append((body, ""))
        else:
            steps[-1] = steps[-1][0], steps[-1][1] + body
    return steps


def plain(line: str) -> str:
    return " ".join(re.sub(r"\d[\d.,]*(e[-+]\d+)?", "N", line).split())


def first_missing(shown: str, printed: str) -> str | None:
    """The lines must come in the same order."""
    rest = map(plain, printed.splitlines())
    return next((line for line in shown.splitlines() if line.strip() and plain(line) not in rest), None)


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def check(work: Path) -> None:
    steps = steps_of(PAGE.read_text())
    (work / "examples").symlink_to(ROOT / "examples")
    script = OPENING + "".join(
        f"{{\n{commands}}} > step{number}.txt\ncat step{number}.txt\n" for number, (commands, _) in enumerate(steps)
    )
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    direct = ",".join(filter(None, ["127.0.0.1", os.environ.get("no_proxy")]))
    variables = os.environ | {"PATH": path, "PORT": str(free_port()), "no_proxy": direct}
    if subprocess.run(["bash", "-c", script], cwd=work, env=variables, stdin=subprocess.DEVNULL).returncode:
        sys.exit(f"error: a command of {PAGE.name} failed.")
    for number, (commands, shown) in enumerate(steps):
        if line := first_missing(shown, (work / f"step{number}.txt").read_text()):
            sys.exit(f"error: {PAGE.name} shows {line!r}, which these commands did not print:\n{commands}")
    print(f"All {len(steps)} blocks of {PAGE.name} ran, and printed what it shows.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--work", type=Path, metavar="DIR", help="a new folder to work in, which is kept")
    if (work := parser.parse_args().work) is None:
        with tempfile.TemporaryDirectory() as folder:
            check(Path(folder))
    elif work.exists():
        parser.error(f"{work} exists. Name a new folder")
    else:
        work.mkdir(parents=True)
        check(work)


if __name__ == "__main__":
    main()
