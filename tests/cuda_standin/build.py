"""Compiles the stand-in's C++ against the installed torch, once, and loads it."""

import ctypes
import hashlib
import importlib.metadata
import importlib.util
import os
import shutil
import subprocess
import sys
from pathlib import Path

HERE = Path(__file__).parent


class Unavailable(Exception):
    """This machine cannot have the stand-in. Code that does not compile is another error."""


def why_unavailable():
    if sys.platform != "linux":
        return "it builds only on Linux"
    if (_torch_folder() / "lib/libtorch_cuda.so").exists():
        return "it needs a CPU build of torch"
    return None if _compiler() else "there is no C++ compiler; install g++ or set CXX"


def _torch_folder():
    return Path(importlib.util.find_spec("torch").submodule_search_locations[0])


def _compiler():
    return shutil.which(os.environ.get("CXX", "g++"))


def load():
    assert "torch" not in sys.modules, "the stand-in must be loaded before torch is imported"
    if why := why_unavailable():
        raise Unavailable(why)
    torch = _torch_folder()
    library = _library_path()
    if not library.exists():
        _compile(_compiler(), torch, library)
    ctypes.CDLL(str(torch / "lib/libtorch_global_deps.so"), ctypes.RTLD_GLOBAL)
    ctypes.CDLL(str(torch / "lib/libtorch_cpu.so"))
    return ctypes.CDLL(str(library))


def _library_path():
    sources = b"".join((HERE / name).read_bytes() for name in ("devices.h", "kernels.cpp", "streams.h"))
    digest = hashlib.sha256(sources + importlib.metadata.version("torch").encode()).hexdigest()
    return HERE / "__pycache__" / f"standin_{digest[:16]}.so"


def _compile(compiler, torch, library):
    library.parent.mkdir(exist_ok=True)
    draft = library.with_suffix(f".{os.getpid()}")  # Another process may be at it too.
    flags = ["-std=c++20", "-O1", "-w", "-shared", "-fPIC", f"-I{torch}/include", f"-L{torch}/lib"]
    subprocess.run([compiler, *flags, HERE / "kernels.cpp", "-o", draft, "-lc10", "-ltorch_cpu"], check=True)
    draft.replace(library)
