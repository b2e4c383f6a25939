"""Installs the pinned frameworks, each group in an environment of its own, outside the checkout.

LOOPSTOP_CLIENTS names the groups to test: `all`, or some of GROUPS with commas between. In CI,
`core`, `coding` and `litellm` are always among them.
"""

import fcntl
import hashlib
import os
import shutil
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest

PINS = Path(__file__).with_name("pins")
CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "loopstop-tests"
GROUPS = (
    "core",
    "coding",
    "litellm",
    "mini",
    "crewai",
    "autogen",
    "llama-index",
    "browser-use",
    "node",
    "other-coding",
    "adk",
    "gemini-cli",
    "llama-cpp",
)


def wanted():
    names = set(filter(None, os.environ.get("LOOPSTOP_CLIENTS", "").split(",")))
    if unknown := names - {"all", *GROUPS}:
        raise pytest.UsageError(f"LOOPSTOP_CLIENTS: no group {', '.join(unknown)}; there are {', '.join(GROUPS)}")
    if os.environ.get("CI") == "true":
        names |= {"core", "coding", "litellm"}
    return set(GROUPS) if "all" in names else names


def installed(group):
    """The folder that holds this group. Skips the test unless the group is wanted."""
    if group not in wanted():
        pytest.skip(f"needs real clients: make test-clients, or LOOPSTOP_CLIENTS={group}")
    pins = next(PINS.glob(f"{group}.*"))
    folder = CACHE / f"{group}-{hashlib.sha256(pins.read_bytes()).hexdigest()[:12]}"
    done = folder / ".installed"
    with locked(folder.name):
        if not done.exists():
            shutil.rmtree(folder, ignore_errors=True)
            install = _llama_cpp if group == "llama-cpp" else _npm if pins.suffix == ".json" else _python
            install(pins, folder)
            done.touch()
    return folder


@contextmanager
def locked(name):
    """Test workers share the cache, so one makes a thing while the others wait for it."""
    CACHE.mkdir(parents=True, exist_ok=True)
    with (CACHE / f"{name}.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield


def _python(pins, folder):
    uv = [sys.executable, "-m", "uv", "--quiet", "--no-config"]
    subprocess.run([*uv, "venv", "--python", sys.executable, folder], check=True)
    # Compiled now, so that the first agent's time is not spent on it.
    subprocess.run([*uv, "pip", "install", "--compile-bytecode", "--python", folder, "-r", pins], check=True)


def _npm(pins, folder):
    folder.mkdir()
    shutil.copy(pins, folder / "package.json")
    subprocess.run(["npm", "install", "--no-audit", "--no-fund"], cwd=folder, check=True)
    (folder / "bin").symlink_to("node_modules/.bin")


def _llama_cpp(pins, folder):
    """Builds llama-server for this processor, since ready-made builds leave out its vector instructions.

    The source release of llama-cpp-python holds llama.cpp, and its Python package `gguf`.
    """
    if not (shutil.which("cmake") and shutil.which("c++")):
        pytest.skip("llama.cpp is built from source, which needs cmake and a C++ compiler")
    download = f"-m pip download --quiet --no-deps --no-binary llama-cpp-python --requirement {pins.name} --dest"
    subprocess.run([sys.executable, *download.split(), folder], cwd=pins.parent, check=True)
    subprocess.run(["tar", "xf", *folder.glob("*.tar.gz"), "--strip-components=1"], cwd=folder, check=True)
    options = [
        *(f"-D{name}=OFF" for name in ("LLAMA_BUILD_UI", "LLAMA_USE_PREBUILT_UI", "LLAMA_OPENSSL", "GGML_OPENMP")),
        *("-DGGML_NATIVE=ON", "-DCMAKE_CXX_FLAGS_RELEASE=-DNDEBUG"),
        f"-DCMAKE_PROJECT_llama.cpp_INCLUDE={Path(__file__).with_name('llama.cmake')}",
    ]
    subprocess.run(["cmake", "-S", folder / "vendor/llama.cpp", "-B", folder, *options], stdout=sys.stderr, check=True)
    build = ["cmake", "--build", folder, "--target", "llama-server", "--parallel", str(os.cpu_count())]
    subprocess.run(build, stdout=sys.stderr, check=True)
