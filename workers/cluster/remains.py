"""What a private Ray would leave behind: its folder, and daemons that outlive a crash."""

import contextlib
import logging
import os
import shutil
import subprocess
import tempfile
from pathlib import Path
from typing import Self

import psutil

from ...configs.polling import polling

log = logging.getLogger(__name__)

_POLL_S = 0.02
_LONGEST_PARENT = 22  # A socket's path has 103 bytes at most, of which the folder's name takes 13 and Ray 68.
# Its input ends when this process does. The pause is for workers, which may still write while they end.
_WATCHER = 'kill -9 $(cat); [ -z "$0" ] || { sleep 1; rm -rf "$0"; }'


class Remains:
    """Removes the folder and the daemons when the block ends. If this process is killed first, a shell does."""

    def __init__(self, keeps_logs: bool) -> None:
        self._keeps_logs = keeps_logs
        self._daemons: set[psutil.Process] = set()
        parent = Path(os.environ.get("RAY_TMPDIR") or tempfile.gettempdir()).absolute()
        parent = parent if len(bytes(parent)) <= _LONGEST_PARENT else Path("/tmp")
        parent.mkdir(parents=True, exist_ok=True)
        self.folder = Path(tempfile.mkdtemp(prefix="ray-", dir=parent))
        # Ray's processes leave temporary files too. They go in the folder, unless that moves them to another place.
        self.variables = {"TMPDIR": str(self.folder)} if parent == Path(tempfile.gettempdir()) else {}
        self._watcher = subprocess.Popen(
            ["/bin/sh", "-c", _WATCHER, "" if keeps_logs else self.folder],
            bufsize=0,
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            env={"PATH": os.defpath + os.pathsep + os.environ.get("PATH", "")},
            start_new_session=True,
        )
        if keeps_logs:
            log.warning("Ray's logs are kept in %s/session_latest/logs", self.folder)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for daemon in self._daemons:
            with contextlib.suppress(psutil.Error):
                for process in [daemon, *daemon.children(recursive=True)]:
                    with contextlib.suppress(psutil.Error):
                        process.kill()
        if not self._keeps_logs:
            shutil.rmtree(self.folder, ignore_errors=True)
        with self._watcher:
            if self._keeps_logs or not self.folder.exists():  # Otherwise, it tries again.
                self._watcher.kill()

    def noting_daemons(self) -> contextlib.AbstractContextManager[None]:
        """Notes each daemon as soon as it starts, since Ray's agents would outlive their raylet by a minute."""

        def note_all() -> None:
            with contextlib.suppress(psutil.Error, OSError):  # The watcher may have been killed.
                self._note_new_daemons()

        return polling(note_all, _POLL_S)

    def _note_new_daemons(self) -> None:
        """The daemons are this process's descendants that were told of a session in the folder."""
        assert self._watcher.stdin
        for process in set(psutil.Process().children(recursive=True)) - self._daemons:
            with contextlib.suppress(psutil.Error):
                if f"{self.folder}/session_" in " ".join(process.cmdline()):
                    self._daemons.add(process)
                    if "agent" in " ".join(process.cmdline()[:3]).lower():  # The others end with their parents.
                        self._watcher.stdin.write(b"%d\n" % process.pid)
