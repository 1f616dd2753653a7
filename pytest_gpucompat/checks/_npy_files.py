from .dali_reader.npy_files import readable_files

__all__ = ["readable_files"]
