"""The audit of installed binaries: ELF symbols, the loader's view, fatbin architectures.

`discovery` plans the audits in the pytest process. `will_it_load`, `will_it_run` and `mixed` carry one out
in a check's child, which has imported torch. The readers and rules that they use run in either.
"""
