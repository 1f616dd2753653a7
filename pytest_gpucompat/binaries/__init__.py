"""The audit of installed binaries: ELF symbols, the loader's view, fatbin architectures."""
