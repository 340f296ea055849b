"""scikit-build-core, with nvcc from NVIDIA's wheels on a machine that has no CUDA toolkit."""

import os
import sys
from pathlib import Path
from typing import Any

import toolchain
from scikit_build_core import build
from scikit_build_core.build import *  # noqa: F403


def _nvcc_wheels() -> list[str]:
    return [toolchain.NVCC_WHEELS] if toolchain.wants_cuda() and not toolchain.installed_nvcc() else []


def _point_cmake_at_nvcc() -> None:
    in_wheels = (Path(folder, toolchain.NVCC_IN_WHEELS) for folder in sys.path)
    nvcc = toolchain.installed_nvcc() or next((str(path) for path in in_wheels if path.exists()), "")
    if toolchain.wants_cuda() and not nvcc:
        sys.exit(f"No nvcc was found. Install {toolchain.NVCC_WHEELS}, or set THINMAT_CUDA=OFF.")
    ours = f"THINMAT_CUDA=ON;THINMAT_NVCC={nvcc}" if toolchain.wants_cuda() else "THINMAT_CUDA=OFF"
    os.environ["SKBUILD_CMAKE_DEFINE"] = ";".join(
        filter(None, ["THINMAT_PYTHON=ON", ours, os.environ.get("SKBUILD_CMAKE_DEFINE")])
    )


def get_requires_for_build_wheel(config_settings: Any = None) -> list[str]:  # type: ignore[no-redef]
    return build.get_requires_for_build_wheel(config_settings) + _nvcc_wheels()


def get_requires_for_build_editable(config_settings: Any = None) -> list[str]:  # type: ignore[no-redef]
    return build.get_requires_for_build_editable(config_settings) + _nvcc_wheels()


def build_wheel(*arguments: Any, **keywords: Any) -> str:  # type: ignore[no-redef]
    _point_cmake_at_nvcc()
    return build.build_wheel(*arguments, **keywords)


def build_editable(*arguments: Any, **keywords: Any) -> str:  # type: ignore[no-redef]
    _point_cmake_at_nvcc()
    return build.build_editable(*arguments, **keywords)
