"""Running Python with timm, which gets a process of its own.

timm imports torchvision, whose compiled operators load only beside a CUDA build of torch. Installed
for all tests, it would keep transformers from importing. No model here calls those operators, so it
is enough to declare the two that torchvision registers as it is imported.
"""

import os
import subprocess
import sys

from matloom.support.cache import cached

#: The last two bring photographs.
PACKAGES = "timm", "torchvision==0.28.0", "scikit-image", "matplotlib"
START = """
import torch
for name in ("nms", "qnms"):
    torch.library.define(f"torchvision::{name}", "(Tensor a, Tensor b, float c) -> Tensor")
"""


def site():
    """Return the folder of the packages."""

    def install(folder):
        options = "--quiet", "--no-deps", "--target", folder
        command = sys.executable, "-m", "pip", "install", *options, *PACKAGES
        subprocess.run(command, check=True, timeout=600)
        (folder / "sitecustomize.py").write_text(START)

    return cached("timm", [*PACKAGES, START], install)


def python(*arguments):
    """Return what the interpreter prints."""
    paths = os.pathsep.join([str(site()), *sys.path])
    environment = os.environ | {"PYTHONPATH": paths}
    command = sys.executable, *arguments
    return subprocess.check_output(command, env=environment, text=True, timeout=3600)
