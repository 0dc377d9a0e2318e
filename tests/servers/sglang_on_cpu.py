"""The `sglang` program for a machine without a GPU. The Makefile puts it in SGLang's environment.

SGLang's wheel expects CUDA in two places, which are filled here. The server itself is the real one.
Its subprocesses import this file again, so they get the same changes.
"""

import os
import sys
from types import ModuleType

# These choose SGLang's code in plain torch, and keep its cache small.
OPTIONS = {
    "--attention-backend": "torch_native",
    "--sampling-backend": "pytorch",
    "--grammar-backend": "none",
    "--max-total-tokens": "8192",
    "--max-running-requests": "64",
}


class MissingKernels(ModuleType):
    """SGLang imports its compiled kernels even if it calls none, and they have no CPU build."""

    def __getattr__(self, name):
        if name.startswith("__"):
            raise AttributeError(name)

        def missing(*args, **kwargs):
            raise NotImplementedError(f"{self.__name__}.{name} needs a GPU.")

        return missing


os.environ.update(SGLANG_USE_CPU_ENGINE="1", HF_HUB_OFFLINE="1")
sys.dont_write_bytecode = False  # Otherwise every start compiles all of SGLang again.
for module in ("sgl_kernel", "sgl_kernel.mamba", "sgl_kernel.kvcacheio"):
    sys.modules[module] = MissingKernels(module)

if "--enable-return-routed-experts" in sys.argv:
    from sglang.srt.mem_cache.pool_host import common

    common._cuda_host_register = lambda *args: None  # It pins the memory that holds the routing.

if __name__ == "__main__":
    from sglang.cli.main import main

    for option, value in OPTIONS.items():
        if option not in sys.argv:
            sys.argv += [option, value]
    sys.argv += ["--disable-overlap-schedule", "--sleep-on-idle"]  # An idle one would take a core.
    main()
