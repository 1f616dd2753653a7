"""The audit of installed binaries: ELF symbols, the loader's view, fatbin architectures.

`discovery` plans the audits in the pytest process. `audit` carries one out in a check's child,
which has imported torch. The readers and rules that both use run in either.
"""
