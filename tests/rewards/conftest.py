import shutil
import subprocess

import pytest


@pytest.fixture(scope="session")
def bubblewrap():
    """Tried without the sandbox, so that a fault of the sandbox fails its tests and does not skip them."""
    if not (program := shutil.which("bwrap")):
        pytest.skip("bubblewrap is not installed")
    trial = subprocess.run(
        [program, "--unshare-all", "--ro-bind", "/", "/", "--dev", "/dev", "true"], capture_output=True, text=True
    )
    if trial.returncode:
        pytest.skip(f"bubblewrap cannot run here: {trial.stderr.strip()}")
    return program


@pytest.fixture
def no_bubblewrap(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
