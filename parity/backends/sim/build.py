"""Compiles sim, the software device, against an installed Paddle, and caches the library."""

from __future__ import annotations

import hashlib
import os
import platform
import shlex
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from filelock import FileLock

from parity.cache import cache_dir
from parity.errors import Unavailable

# Paddle permits bfloat16 AMP to four device types. Of those that are not `npu`, it treats this one like any plug-in.
DEFAULT_TYPE = "intel_hpu"
LIBRARY = "libparity_sim.so"
# The versions whose signatures the kernels in native/own have. A wheel has no headers to check them against.
OWN_KERNELS_MATCH = ("3.3.1",)

_HERE = Path(__file__).parent
_NATIVE = _HERE / "native"
_ENTRIES = _NATIVE / "entries.cc"
_FLAGS = ["-std=c++17", "-fPIC", "-w", "-ffp-contract=off", "-fvisibility-inlines-hidden"]


def build(paddle_root: Path, paddle_version: str, progress: Callable[[str], None]) -> Path:
    """The folder for `CUSTOM_DEVICE_ROOT`. `paddle_root` is the folder of the `paddle` package."""
    if sys.platform != "linux" or platform.machine() not in ("x86_64", "aarch64"):
        raise Unavailable(f"sim needs Linux on x86-64 or AArch64, not {sys.platform} on {platform.machine()}")
    folder = cache_dir() / "sim" / f"{paddle_version}-{_fingerprint(paddle_root)}"
    if _is_intact(folder):
        return folder
    compiler = _compiler()
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(f"{folder}.lock"):
            if not _is_intact(folder):
                progress(f"compiling the software device for Paddle {paddle_version} (once, about 30 s)")
                with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
                    _install(_compile(compiler, paddle_root, paddle_version, Path(scratch)), folder)
    except OSError as error:
        raise Unavailable(f"sim cannot be built in {folder.parent} (set PARITY_CACHE_DIR): {error}") from error
    return folder


def _fingerprint(paddle_root: Path) -> str:
    """Changes with the source, and with the Paddle installation, whose path is linked into the library."""
    digest = hashlib.sha256(os.fsencode(paddle_root.resolve()))
    for path in [_HERE / "build.py", _HERE / "kernels.py", _HERE / "kernels.toml", *sorted(_NATIVE.rglob("*.*"))]:
        digest.update(path.read_bytes())
    return digest.hexdigest()[:16]


def _checksum(library: Path) -> bytes:
    return hashlib.sha256(library.read_bytes()).hexdigest().encode()


def _is_intact(folder: Path) -> bool:
    try:
        return _checksum(folder / LIBRARY) == (folder / "sha256").read_bytes()
    except OSError:
        return False


def _install(library: Path, folder: Path) -> None:
    """The checksum comes last, so that an interrupted build counts as none."""
    folder.mkdir(exist_ok=True)
    os.replace(library, folder / LIBRARY)
    (folder / "sha256").write_bytes(_checksum(folder / LIBRARY))


def _compiler() -> list[str]:
    if chosen := os.environ.get("CXX", "").strip():
        try:
            command = shlex.split(chosen)
        except ValueError as error:
            raise Unavailable(f"sim cannot read CXX={chosen!r}: {error}") from error
        if not shutil.which(command[0]):
            raise Unavailable(f"sim needs a C++ compiler, and CXX={chosen!r} is not a program")
        return command
    for name in ("g++", "c++", "clang++"):
        if shutil.which(name):
            return [name]
    raise Unavailable("sim needs a C++17 compiler: install g++, or name one in CXX")


def _compile(compiler: list[str], paddle_root: Path, paddle_version: str, scratch: Path) -> Path:
    from parity.backends.sim import kernels  # a cache hit does without its imports

    include = paddle_root.resolve() / "include"
    if not (include / "paddle/phi/backends/device_ext.h").exists():
        raise Unavailable(f"sim needs Paddle's plug-in headers, which are not in {include}")
    (scratch / "kernels.inc").write_text(kernels.table(include))
    # Paddle's headers take most of the time, so all the files that need them form one translation unit.
    sources = [path for path in sorted([*_NATIVE.glob("*.cc"), *_NATIVE.glob("runtime/*.cc")]) if path != _ENTRIES]
    defines = ["-DPADDLE_WITH_CUSTOM_DEVICE", "-DPADDLE_WITH_CUSTOM_KERNEL", f'-DSIM_DEFAULT_TYPE="{DEFAULT_TYPE}"']
    if paddle_version.startswith("2.") and any(paddle_root.glob("libs/libdnnl*")):
        defines.append("-DPADDLE_WITH_DNNL")  # which changes the size of a tensor there
    if paddle_version in OWN_KERNELS_MATCH:
        sources += kernels.OWN
        defines.append("-DSIM_OWN_KERNELS")
    (scratch / "sim.cc").write_text("".join(f'#include "{path.relative_to(_NATIVE)}"\n' for path in sources))
    paths = [f"-I{path}" for path in (_NATIVE, scratch, include, include / "third_party")]
    units = [["-O1", *defines, *paths, "sim.cc"], ["-O0", str(_ENTRIES)]]
    with ThreadPoolExecutor() as pool:
        list(pool.map(lambda unit: _run([*compiler, *_FLAGS, "-c", *unit], scratch), units))
    _run([*compiler, "-shared", "-s", "sim.o", "entries.o", "-o", LIBRARY, *_linked(paddle_root.resolve())], scratch)
    return scratch / LIBRARY


def _linked(paddle_root: Path) -> list[str]:
    """Paddle 2 keeps its kernels in its Python extension, and Paddle 3 in a library of their own."""
    kernels = paddle_root / "libs/libphi_core.so"
    libraries = [kernels if kernels.exists() else paddle_root / "base/libpaddle.so", paddle_root / "libs/libcommon.so"]
    return [
        argument
        for path in libraries
        for argument in (f"-L{path.parent}", f"-l:{path.name}", "-Xlinker", f"-rpath={path.parent}")
    ]


def _run(command: list[str], folder: Path) -> None:
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True, errors="replace")
    if done.returncode:
        lines = done.stderr.splitlines()
        reasons = [line for line in lines if "error" in line][:8] or lines[-8:]
        raise Unavailable("\n".join([f"sim did not compile: {command[0]} exited with {done.returncode}", *reasons]))
