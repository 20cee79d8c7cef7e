"""A small disk that can be filled, in a mount namespace of its own."""

import contextlib
import subprocess
from pathlib import Path


class SmallDisk:
    """Only a command that begins with `prefix` sees it at `folder`. This process sees it at `view`."""

    def __init__(self, folder, size="32m"):
        folder.mkdir()
        script = 'mount -t tmpfs -o size="$1" none "$0" && echo mounted && exec cat'  # It ends with its input.
        self._folder, self._command = folder, ["unshare", "--mount", "sh", "-c", script, folder, size]

    def __enter__(self):
        self._holder = subprocess.Popen(self._command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        assert self._holder.stdout.readline(), "this needs the right to make mount namespaces, which root has"
        self.prefix = ["nsenter", "--mount", "--target", str(self._holder.pid)]
        self.view = Path(f"/proc/{self._holder.pid}/root{self._folder}")
        return self

    def __exit__(self, *_):
        self._holder.communicate()

    @contextlib.contextmanager
    def full(self):
        filler = self.view / "filler"
        with filler.open("wb", buffering=0) as file, contextlib.suppress(OSError):
            for _ in range(1024):
                file.write(bytes(1 << 20))
        try:
            yield
        finally:
            filler.unlink()
