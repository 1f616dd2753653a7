"""Each Python of a trimmed project runs this at its start. It leaves out slow modules that few tests are about."""

import sys
from importlib.machinery import ModuleSpec

LEFT_OUT = {
    # Kernels for tensors without data, which the compiler uses. They are a third of `import torch`.
    "torch._meta_registrations",
    # These two families read every installed package whenever a run is planned.
    "pytest_gpucompat.checks.binary",
    "pytest_gpucompat.checks.import_",
}


class EmptyModules:
    """An importer that gives an empty module for each name in LEFT_OUT, and refuses torch's compiler."""

    def find_spec(self, name, path=None, target=None):
        if name == "torch._dynamo":
            raise ImportError("torch's compiler needs what was left out; mark this test `untrimmed`")
        return ModuleSpec(name, self) if name in LEFT_OUT else None

    def create_module(self, spec):
        return None

    def exec_module(self, module):
        if module.__name__.startswith("torch."):
            _finish_generator_class()


def _finish_generator_class():
    """torch.Generator needs this one line of the modules that were left out."""
    import torch

    if hasattr(torch._C, "_set_generator_metaclass"):
        from torch._opaque_base import OpaqueBaseMeta

        torch._C._set_generator_metaclass(OpaqueBaseMeta)


sys.meta_path.insert(0, EmptyModules())
