"""Whose code a file is. Live runs and imported traces share this one definition."""

from __future__ import annotations

import functools
import os
import re
import sys

USER = 0
LIBRARY = 1
RUNTIME = 2  # Python, torch, their generated code and syncprof itself

COMMAND_FILE = "<syncprof-command>"  # the name of code that was given with -c
PACKAGE = os.path.dirname(os.path.dirname(os.path.abspath(__file__))) + os.sep
# torch.profiler strips the folders of sys.path from file names, so there a library is
# known only by its name.
KNOWN_LIBRARIES = frozenset(
    """transformers accelerate datasets diffusers peft trl timm tokenizers safetensors huggingface_hub torchvision
    torchaudio torchmetrics torchrec torchao lightning lightning_fabric pytorch_lightning lightning_utilities deepspeed
    einops numpy scipy pandas sklearn PIL cv2 tqdm wandb tensorboard triton sympy ray hydra omegaconf click fire absl
    apex flash_attn xformers vllm sglang IPython ipykernel tornado zmq traitlets psutil""".split()
)
_LIKELY_USERS = {"test", "code", "profile", "trace", "parser"}
_RUNTIME_NAMES = set(sys.stdlib_module_names) - _LIKELY_USERS
_RUNTIME_NAMES |= {
    "torch",
    "functorch",
    "typing_extensions",
    "sitecustomize",
    "usercustomize",
}
_INSTALLED = re.compile(r".*(?:site|dist)-packages/([^/]*)")
_RUNTIME_PATH = re.compile(
    r"/[Ll]ib(64)?/python3[^/]*/|/Python3\d+/[Ll]ib/|/(site|user)customize\.py$|/\.triton/|/torchinductor_"
    r"|/bin/(syncprof|torchrun|accelerate|deepspeed|pytest|ipython3?|kernprof|coverage)$|/pytorch/torch/"
)
# Inductor names a module by its hash, under two of the hash's letters, wherever its
# cache is.
_GENERATED = re.compile(r"(^|/)([a-z2-7]{2})/c\2[a-z2-7]{49}\.py$")
# These only pass a call on, so the site of a sync is their caller.
WRAPPERS = re.compile(
    r"[/\\]torch[/\\](_tensor|_tensor_str|_utils|_ops|_jit_internal|functional|overrides|utils[/\\]_device"
    r"|nn[/\\]functional|(cuda|accelerator)[/\\](__init__|streams|memory))\.py$"
)


def is_generated(file: str) -> bool:
    return bool(_GENERATED.search(file.replace("\\", "/")))


@functools.lru_cache(4096)
def owner_of(file: str) -> int:
    """Return USER, LIBRARY or RUNTIME.

    `file` is absolute, or as torch.profiler shortens it.
    """
    path = file.replace("\\", "/")
    if path.startswith("<"):
        return USER if path.startswith(("<ipython", "<syncprof-")) else RUNTIME
    if file.startswith(PACKAGE) or is_generated(path):
        return RUNTIME
    installed = _INSTALLED.match(path)
    top = (installed[1] if installed else path.split("/")[0]).removesuffix(".py")
    if top in _RUNTIME_NAMES:
        return RUNTIME
    if installed or top in KNOWN_LIBRARIES:
        return LIBRARY
    is_standard = file.startswith(os.path.dirname(os.__file__) + os.sep)
    is_in_bin = os.path.dirname(file) == os.path.join(sys.prefix, "bin")
    is_installed_command = is_in_bin and not file.endswith(".py")
    if is_standard or is_installed_command or _RUNTIME_PATH.search(path):
        return RUNTIME
    return USER
