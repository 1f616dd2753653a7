"""Each Python of a trimmed project runs this at its start. It leaves out slow modules that few tests are about."""

import sys
from importlib.machinery import ModuleSpec
from types import ModuleType


class TorchWithoutMetaKernels:
    """An importer that leaves torch's kernels for tensors without data empty. They are a third of `import torch`."""

    def find_spec(self, name, path=None, target=None):
        if name == "torch._dynamo":
            raise ImportError("torch's compiler needs the meta kernels; mark this test `untrimmed`")
        if name == "torch._meta_registrations":
            return ModuleSpec(name, self)
        return None

    def create_module(self, spec):
        return None

    def exec_module(self, module):
        import torch

        # torch.Generator needs this one line of what the real module imports.
        if hasattr(torch._C, "_set_generator_metaclass"):
            from torch._opaque_base import OpaqueBaseMeta

            torch._C._set_generator_metaclass(OpaqueBaseMeta)


sys.meta_path.insert(0, TorchWithoutMetaKernels())

# These two families read every installed package whenever a run is planned.
for family in ("pytest_gpucompat.checks.binary", "pytest_gpucompat.checks.import_"):
    sys.modules[family] = ModuleType(family)
