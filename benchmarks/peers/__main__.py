"""Install the peers under build/peers, then run the comparison with that Python."""

import os
import subprocess
import sys
import venv
from pathlib import Path

HERE = Path(__file__).resolve().parent
ROOT = HERE.parents[1]
VENV = ROOT / "build" / "peers" / "venv"
PYTHON = VENV / "bin" / "python"


def install() -> None:
    requirements, stamp = HERE / "requirements.txt", VENV / ".installed"
    pins = requirements.read_text()
    if stamp.exists() and stamp.read_text() == pins:
        return
    print(f"installing the peers in {VENV}", flush=True)
    venv.create(VENV, with_pip=True)
    pip = [str(PYTHON), "-m", "pip", "install", "--quiet", "--no-warn-conflicts", "--no-deps"]
    subprocess.run([*pip, next(pin for pin in pins.splitlines() if pin.startswith("torch=="))], check=True)
    subprocess.run([*pip, "--requirement", str(requirements)], check=True)
    # Where the torch of this platform needs more, such as CUDA libraries, this adds it.
    subprocess.run([*pip[:-1], "torch", "--constraint", str(requirements)], check=True)
    stamp.write_text(pins)


if __name__ == "__main__":
    if not {"-h", "--help"} & set(sys.argv):
        install()
    python = str(PYTHON) if (VENV / ".installed").exists() else sys.executable
    command = [python, "-m", "benchmarks.peers.compare", *sys.argv[1:]]
    os.execve(python, command, os.environ | {"PYTHONPATH": str(ROOT)})
