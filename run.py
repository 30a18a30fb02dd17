"""Sets up .venv in this clone if needed, then runs the demo or the tests.

python run.py demo [--out DIR]
python run.py test [pytest arguments]
"""

import os
import subprocess
import sys
from pathlib import Path

WINDOWS = sys.platform == "win32"
VENV = Path(".venv")
PYTHON = VENV / "Scripts" / "python.exe" if WINDOWS else VENV / "bin" / "python"
# The arguments of each `pip install`. torchattacks' adapter is tested without its pins, which would downgrade requests.
INSTALLS = {"demo": ["--editable ."], "test": ["--editable .[dev]", "--no-deps torchattacks==3.5.1"]}
MODULES = {"demo": ["neurobust", "demo"], "test": ["pytest"]}


def install(task: str) -> None:
    """Does nothing if it has been done since pyproject.toml last changed."""
    stamp, wanted = VENV / f"installed-{task}", Path("pyproject.toml").read_bytes()
    if stamp.is_file() and stamp.read_bytes() == wanted:
        return
    commands = [] if VENV.is_dir() else [[sys.executable, "-m", "venv", str(VENV)]]
    commands += [[str(PYTHON), "-m", "pip", "install", *words.split()] for words in INSTALLS[task]]
    for command in commands:
        if status := subprocess.call(command):
            sys.exit(status)
    stamp.write_bytes(wanted)


def main(task: str = "", *arguments: str) -> None:
    if task not in MODULES:
        print(__doc__, file=sys.stderr)
        sys.exit(2)
    os.chdir(Path(__file__).resolve().parent)
    install(task)
    command = [str(PYTHON.absolute()), "-m", *MODULES[task], *arguments]
    if WINDOWS:  # whose exec returns to the shell at once, and loses the status
        sys.exit(subprocess.call(command))
    os.execv(command[0], command)


if __name__ == "__main__":
    main(*sys.argv[1:])
