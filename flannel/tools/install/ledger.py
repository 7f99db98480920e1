"""What `install` has made and what it has replaced. It is written before each change."""

import hashlib
import os
import shutil
import sys
import time
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

import msgspec

from cni import files
from cni.plugins import LAUNCHED
from flannel.errors import SetupError
from flannel.tools.install import HOME

FORMAT = 1
_IN_USE_SECONDS = 30 if sys.platform == "win32" else 0
# Plugin directories that an upgrade of the distribution replaces, each from a folder that stays.
_REPLACED_BY_UPGRADES = (("rke2", "bin"), ("k3s", "data", "current", "bin"))


class Placed(msgspec.Struct):
    digests: list[str]  # Of what we put there: the last two, since a crash can leave either.
    original: str = ""  # The name of what was there before, under `replaced`.


class Service(msgspec.Struct):
    flags: list[str] = []
    version: str = ""
    net_conf: dict[str, Any] = {}
    was_enabled_by_us: bool = False
    applied: str = ""  # A digest of all that it was last started with.
    replaced_command: str = ""  # Of a Windows service that had its name.


class KubeProxy(msgspec.Struct):
    program: str
    kubeconfig: str = ""  # Empty if it is flanneld's.
    version: str = ""
    applied: str = ""


class Given(msgspec.Struct):
    """The flags that later installs remember, by name."""

    own: dict[str, str | bool] = {}
    daemon: dict[str, list[str]] = {}
    secret: list[str] = []  # More of flanneld's, whose values are in the secrets file.


class Ledger(msgspec.Struct):
    """installed.json: what `install` has put on this node, and what was there before."""

    bin_dir: str
    format: int = FORMAT
    subnet_file: str = ""
    versions: list[str] = []  # The launchers', and then the one before.
    placed: dict[str, Placed] = {}
    directories: list[str] = []
    service: Service | None = None
    has_firewall_rule: bool = False
    kube_proxy: KubeProxy | None = None
    given: Given | None = None
    cluster_plugins: list[str] = []  # The chained plugins that came from cni-conf.json.

    @classmethod
    def first_of(cls, bin_dirs: Iterable[str]) -> "Ledger":
        """That of the first directory that has been installed to, or else a blank for the first."""
        blanks = [cls(os.path.abspath(each)) for each in bin_dirs]
        used = (each for each in blanks if each.home.is_dir() or each.path.exists())
        return cls.load(next(used, blanks[0]).bin_dir)

    @classmethod
    def load(cls, bin_dir: str) -> "Ledger":
        blank = cls(os.path.abspath(bin_dir))
        try:
            content = files.read(str(blank.path))
            ledger = blank if content is None else msgspec.json.decode(content, type=cls)
        except msgspec.DecodeError as error:
            raise SetupError(f"{blank.path} is damaged: {error}") from error
        if ledger.format != FORMAT:
            raise SetupError(f"{blank.path} has format {ledger.format}; use a newer pyflannel")
        if not blank.home.exists() or blank.home.samefile(_nearest(ledger.home)):
            return ledger
        raise SetupError(f"{blank.home} was made for {ledger.bin_dir}; remove it, and install anew")

    @property
    def home(self) -> Path:
        return Path(self.bin_dir, HOME)

    @property
    def path(self) -> Path:
        return self._records / "installed.json"

    @property
    def replaced(self) -> Path:
        return self._records / "replaced"

    @property
    def _lasting_home(self) -> Path:
        """The copies of the program may go with their launchers. The record of the rest may not."""
        parts = Path(os.path.normcase(self.bin_dir)).parts
        for tail in _REPLACED_BY_UPGRADES:
            if parts[-len(tail) :] == tail:
                return Path(self.bin_dir).parents[len(tail) - 2] / HOME
        return self.home

    @property
    def _records(self) -> Path:
        return self.home if (self.home / "installed.json").exists() else self._lasting_home

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Raises if another install is at work, or has been since this was loaded."""
        self.make_directories(self.home)
        lock, busy = self.home / "lock", f"another install is at work in {self.home}"
        with ExitStack() as stack:
            try:
                stack.enter_context(files.locked(str(lock), wait=False))
            except BlockingIOError as error:
                raise SetupError(busy) from error
            if self != self.load(self.bin_dir):
                raise SetupError(busy)
            self._move_records()
            yield
        if not self.path.exists():  # It has been uninstalled. Windows could not do this sooner.
            lock.unlink()
            made = map(Path, reversed(self.directories))
            for directory in (self.replaced, self.home, self._records, *made):
                with suppress(OSError):  # Whatever was replaced and not put back stays.
                    os.rmdir(directory)

    def save(self) -> None:
        content = msgspec.json.format(msgspec.json.encode(self))
        files.make_directories(str(self._records))
        files.replace(str(self.path), content, 0o644, durable=True)

    def make_directories(self, directory: Path, mode: int = 0o755) -> None:
        missing = [str(each) for each in (directory, *directory.parents) if not each.exists()]
        files.make_directories(str(directory), mode)
        if missing:
            self.directories = sorted({*self.directories, *missing})
            self.save()

    def is_ours(self, path: str) -> bool:
        return path in self.placed and _digest_at(path) in self.placed[path].digests

    def place(self, path: str, content: bytes | None, mode: int = 0o644) -> None:
        """Replace the file in one step, or with None remove it, keeping what was not ours."""
        self.make_directories(Path(path).parent)
        was_ours, entry = self.is_ours(path), self.placed.get(path)
        kept = self._keep(path) if os.path.lexists(path) and not was_ours else ""
        digests = [_digest(content), *([_digest_at(path)] if was_ours else [])]
        # What takes a launcher's place is an upgrade of the original; a config's, an edit of ours.
        is_upgrade = kept and is_launcher(path)
        self.placed[path] = Placed(digests, entry.original if entry and not is_upgrade else kept)
        self.save()
        if content is None:
            files.remove(path)
        else:
            files.remove(draft := files.draft_of(path))
            files.create(draft, content, mode, durable=True)
            _switch(draft, path)

    def restore(self, path: str) -> None:
        """A file that someone else has changed since is theirs, and stays."""
        original = self.replaced / self.placed[path].original
        has_original = original != self.replaced and os.path.lexists(original)
        is_ours = self.is_ours(path) or not os.path.lexists(path)
        if is_ours and has_original:
            files.make_directories(os.path.dirname(path))
            _copy(str(original), files.draft_of(path))
            _switch(files.draft_of(path), path)
        elif is_ours:
            _switch(None, path)
        if has_original and _digest_at(str(original)) == _digest_at(path):
            original.unlink()
        del self.placed[path]
        self.save()

    def _move_records(self) -> None:
        """From where the first release kept them. The ledger last, since it says where they are."""
        if self._records != self._lasting_home:
            files.make_directories(str(self._lasting_home))
            files.make_directories(str(replaced := self._lasting_home / "replaced"), 0o700)
            for original in self.replaced.glob("*"):
                _copy(str(original), str(replaced / original.name))
            content, left = self.path.read_bytes(), self.replaced
            files.replace(str(self._lasting_home / self.path.name), content, 0o644, durable=True)
            self.path.unlink()
            shutil.rmtree(left, ignore_errors=True)

    def _keep(self, path: str) -> str:
        files.make_directories(str(self.replaced), 0o700)
        name = f"{os.path.basename(path)}.{_digest_at(path)[:8]}"
        _copy(path, str(self.replaced / name))
        return name


def is_launcher(path: str) -> bool:
    return os.path.basename(path).removesuffix(".exe") in LAUNCHED


def holds(path: str, content: bytes | None) -> bool:
    return _digest_at(path) == _digest(content)


def _digest(content: bytes | None) -> str:
    return "" if content is None else hashlib.sha256(content).hexdigest()


def _digest_at(path: str) -> str:
    is_link = os.path.islink(path)
    return _digest(b"link to " + os.fsencode(os.readlink(path)) if is_link else files.read(path))


def _nearest(path: Path) -> Path:
    return next(each for each in (path, *path.parents) if each.exists())


def _copy(source: str, target: str) -> None:
    files.remove(target)
    shutil.copy2(source, target, follow_symlinks=False)
    if sys.platform == "linux":
        status = os.lstat(source)
        with suppress(PermissionError):
            os.lchown(target, status.st_uid, status.st_gid)


def _switch(draft: str | None, path: str) -> None:
    """Windows will not replace a running program. Moving it aside first would leave a gap."""
    deadline = time.monotonic() + _IN_USE_SECONDS
    while True:
        try:
            return os.replace(draft, path) if draft else files.remove(path)
        except OSError as error:
            if not isinstance(error, PermissionError) or time.monotonic() >= deadline:
                files.remove(files.draft_of(path))
                raise OSError(f"cannot replace {path}: {error.strerror}") from error
        time.sleep(0.005)
