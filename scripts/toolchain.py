"""Installs what the build lacks into a virtual environment under build/, with no need for root.

Prints the settings that the Makefile includes. It needs only a C compiler and Python.
"""

import ctypes.util
import os
import platform
import re
import shutil
import subprocess
import sys
from pathlib import Path

# CUDA 13.0 needs driver 580.
NVCC_WHEELS = "cuda-toolkit[nvcc,nvvm,crt,cudart,cccl]==13.0.*"
CUBLAS_WHEELS = "cuda-toolkit[cublas]==13.0.*"
NVCC_IN_WHEELS = "nvidia/cu13/bin/nvcc"


def version_of(program: str | None, pattern: str) -> tuple[int, ...]:
    if not program or not shutil.which(program):
        return ()
    found = re.search(
        pattern, subprocess.run([program, "--version"], capture_output=True, text=True, check=False).stdout
    )
    return tuple(map(int, found.groups())) if found else ()


def installed_nvcc() -> str | None:
    """The path of an nvcc that is new enough, unless THINMAT_CUDA=WHEELS asks for the one from PyPI."""
    if os.environ.get("THINMAT_CUDA", "").upper() == "WHEELS":
        return None
    homes = [os.environ.get("CUDA_HOME"), os.environ.get("CUDA_PATH")]
    places = [
        *(f"{home}/bin/nvcc" for home in homes if home),
        shutil.which("nvcc"),
        "/usr/local/cuda/bin/nvcc",
    ]
    return next((place for place in places if version_of(place, r"release (\d+)\.(\d+)") >= (12, 8)), None)


def wants_cuda() -> bool:
    return platform.machine() in ("x86_64", "aarch64") and os.environ.get("THINMAT_CUDA", "").upper() != "OFF"


def install(tools: Path, requirement: str, pattern: str) -> Path:
    """The file that `pattern` matches, installing `requirement` first if there is none."""
    if not any(tools.glob(pattern)):
        print(f"Installing {requirement} into {tools}", file=sys.stderr)
        if not (tools / "bin/pip").exists():
            subprocess.run([sys.executable, "-m", "venv", tools], check=True, stdout=sys.stderr)
        subprocess.run([tools / "bin/pip", "install", "--quiet", requirement], check=True, stdout=sys.stderr)
    return next(tools.glob(pattern))


def build_settings(tools: Path) -> dict[str, object]:
    has_cmake = version_of("cmake", r"version (\d+)\.(\d+)") >= (3, 22)
    settings: dict[str, object] = {
        "CMAKE": shutil.which("cmake") if has_cmake else install(tools, "cmake", "bin/cmake"),
        "CMAKE_GENERATOR": "Ninja" if shutil.which("ninja") else "Unix Makefiles",
    }
    if wants_cuda():
        settings["NVCC"] = installed_nvcc() or install(
            tools, NVCC_WHEELS, f"lib/*/site-packages/{NVCC_IN_WHEELS}"
        )
    return settings


def baseline_settings(tools: Path) -> dict[str, object]:
    """The dense libraries that thinmat-bench compares with. It also runs without them."""
    wheels = {"THINMAT_OPENBLAS": ("scipy-openblas32", "scipy_openblas32/lib/libscipy_openblas*.so")}
    if ctypes.util.find_library("cuda") and not ctypes.util.find_library("cublasLt"):
        wheels["THINMAT_CUBLASLT"] = (CUBLAS_WHEELS, "nvidia/cu13/lib/libcublasLt.so.*")
    settings: dict[str, object] = {}
    for variable, (requirement, pattern) in wheels.items():
        try:
            settings[variable] = os.environ.get(variable) or install(
                tools, requirement, f"lib/*/site-packages/{pattern}"
            )
        except subprocess.CalledProcessError:
            print(f"Could not install {requirement}; going on without it", file=sys.stderr)
    return settings


if __name__ == "__main__":
    folder = Path("build/tools").resolve()
    for name, value in {"build": build_settings, "baselines": baseline_settings}[sys.argv[1]](folder).items():
        print(f"export {name} := {value}")
