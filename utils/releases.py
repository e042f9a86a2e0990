"""Other releases of transformers and packages that few tests need, in folders that go before `.venv` on PYTHONPATH.

`python -m utils.releases [NAME ...]` installs them; without arguments, all that the tests use.
`python -m utils.releases --run MODULE NAME ...` runs a module on each of them.
A name is a version of transformers, or a key of `_OTHERS`.
"""

import os
import shutil
import subprocess
import sys
import tempfile
from importlib import metadata
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
FOLDER = ROOT / ".releases"

# The references for parity and speed.
CURRENT, LAST_4X = "5.27.1", "4.57.6"

# 4.x needs the old hub, and its Trainer a `datasets` that fits that hub.
_BESIDE_4X = ["huggingface-hub==0.36.2", "datasets==4.8.5", "httpx==0.28.1", "httpcore==1.0.9"]
_TOKENIZERS = {"4.41.2": "0.19.1", "4.49.0": "0.21.4", "4.50.3": "0.21.4", "4.57.6": "0.22.2"}

WRAPPERS, OLDEST_TORCH, LIGER = "wrappers", "torch-2.11", "liger"
# On Linux the usual torch is a CUDA build. It imports only beside these libraries, but needs none of its others.
_CUDA_LIBRARIES = """
    cublas==13.1.0.3 cuda-cupti==13.0.85 cuda-nvrtc==13.0.88 cuda-runtime==13.0.96 cudnn-cu13==9.19.0.56
    cufft==12.0.0.61 cufile==1.15.1.6 curand==10.4.0.35 cusparse==12.6.3.3 cusparselt-cu13==0.8.0
    nccl-cu13==2.28.9 nvjitlink==13.0.88 nvshmem-cu13==3.4.5
"""
# The Makefile passes on where to find another build.
_BESIDE_TORCH = os.environ.get("TORCH_SOURCE", "").split() or [
    f"nvidia-{library}; sys_platform == 'linux'" for library in _CUDA_LIBRARIES.split()
]
_OTHERS = {
    WRAPPERS: ["deepspeed==0.20.4", "bitsandbytes==0.51.0", "einops==0.8.1", "hjson==3.1.0", "py-cpuinfo==9.0.0"],
    OLDEST_TORCH: ["torch==2.11.0", "torchvision==0.26.0", *_BESIDE_TORCH],  # Qwen's processors need torchvision.
    LIGER: ["liger-kernel==0.8.7"],
}


def release_folder(version: str) -> Path:
    """The folder that holds this release's packages, installed first if need be."""
    if version == metadata.version("transformers"):
        return Path(str(metadata.distribution("transformers").locate_file("")))
    folder = FOLDER / version
    if version == "latest":
        shutil.rmtree(folder, ignore_errors=True)
    if not folder.exists():
        _install(version, folder)
    return folder


def _packages(version: str) -> list[str]:
    if version in _OTHERS:
        return ["--no-deps", *_OTHERS[version]]
    packages = ["transformers" if version == "latest" else f"transformers=={version}"]
    if version in _TOKENIZERS:
        packages += ["--no-deps", f"tokenizers=={_TOKENIZERS[version]}", *_BESIDE_4X]
        packages += [] if version == LAST_4X else ["peft==0.11.1"]  # `Trainer` imports whichever it finds
    return packages


def _install(version: str, folder: Path) -> None:
    FOLDER.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory(dir=FOLDER) as staging:
        target = Path(staging, "release")
        pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-compile", "--no-warn-conflicts"]
        subprocess.run([*pip, "--target", str(target), *_packages(version)], check=True)
        if not folder.exists():  # another test process may have been quicker
            target.rename(folder)


def environment(version: str, overlay: bool, tensorflow: bool = False) -> dict[str, str]:
    """The environment of a process that runs on this release."""
    folder = release_folder(version)
    paths = [str(ROOT), *([str(folder)] if folder.is_relative_to(FOLDER) else [])]
    settings = {
        "PYTHONPATH": os.pathsep.join(paths),
        "COLLATEKIT_OVERLAY": "1" if overlay else "0",
        "TF_CPP_MIN_LOG_LEVEL": "3",
    }
    # 4.x imports every framework that it finds, unless it is told which to use.
    frameworks = {"USE_TORCH": "auto", "USE_TF": "auto"} if tensorflow else {"USE_TF": "0", "USE_FLAX": "0"}
    return os.environ | settings | frameworks


if __name__ == "__main__":
    if sys.argv[1:2] == ["--run"]:
        for wanted in sys.argv[3:]:
            subprocess.run([sys.executable, "-m", sys.argv[2]], env=environment(wanted, overlay=True), check=True)
    else:
        for wanted in sys.argv[1:] or [*_TOKENIZERS, WRAPPERS, OLDEST_TORCH]:
            release_folder(wanted)
