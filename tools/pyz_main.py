"""The start of gpucompat.pyz. It unpacks itself for one run, since children and data need real files."""

import sys

sys.dont_write_bytecode = True


def main():
    if sys.version_info < (3, 8):  # noqa: UP036
        sys.exit("gpucompat needs Python 3.8 or later, and this is " + sys.version.split()[0])
    archive = sys.path.pop(0)
    import tempfile
    import zipfile

    try:
        scratch = tempfile.TemporaryDirectory(prefix="gpucompat-pyz-")
        with zipfile.ZipFile(archive) as packed:
            packed.extractall(scratch.name)
    except OSError as error:
        sys.stderr.write("gpucompat: cannot unpack itself; set TMPDIR to a writable folder: " + str(error) + "\n")
        return 4
    with scratch:
        sys.path.insert(0, scratch.name)
        from pytest_gpucompat.cli import commands

        return commands.main()


if __name__ == "__main__":
    sys.exit(main())
