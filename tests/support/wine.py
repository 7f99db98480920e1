"""A Windows node: Windows CPython under Wine, with our wheel installed by its own pip."""

import json
import shutil
from contextlib import contextmanager
from functools import partial
from subprocess import DEVNULL, PIPE, Popen

from tests.simulator import server
from tests.support import calls
from tests.support.hosts import end, run, start, words
from tests.support.tools import PATH, eventually, installed, program

PYTHON = r"C:\py\python.exe"
SCRIPTS = r"C:\py\Scripts"
LAUNCHERS = r"C:\cni plugins"
KUBERNETES = ("--kube-subnet-mgr", r"--kubeconfig-file=C:\etc\kubeconfig")

# Wine's iphlpapi.dll lacks the write calls, and other DLLs of its own need it where it is.
SITECUSTOMIZE = """
import ctypes
real = ctypes.WinDLL
ctypes.WinDLL = lambda name, **how: real(name.replace("iphlpapi", "iphelper_stand_in"), **how)
"""
# Takes the store's lock as Go's host-local does, and holds it until a file appears.
LOCK_HOLDER = """
import ctypes, msvcrt, os, sys, time
lock = open(sys.argv[1], "a+")
handle = ctypes.c_void_p(msvcrt.get_osfhandle(lock.fileno()))
assert ctypes.windll.kernel32.LockFileEx(handle, 2, 0, 1, 0, ctypes.create_string_buffer(32))
print("locked", flush=True)
deadline = time.monotonic() + 60
while not os.path.exists("C:/run/release") and time.monotonic() < deadline:
    time.sleep(0.02)
"""


class Windows:
    bin = SCRIPTS  # Where its runtime finds our plugins.

    def __init__(self, host, wheel):
        self.host = host
        self._wine, self._server = program("wine64", "wine"), program("wineserver64", "wineserver")
        self.compiler, python = program("x86_64-w64-mingw32-gcc"), installed("windows-python")
        prefix = host.directory / "wine"
        self.drive = prefix / "drive_c"
        self.env = {
            "HOME": str(host.directory),
            "LANG": "C.UTF-8",
            "WINEPREFIX": str(prefix),
            "WINEDEBUG": "-all",
            "WINEDLLOVERRIDES": "mscoree=;mshtml=",
        }
        prefix.mkdir()
        host.cleanup.callback(shutil.rmtree, prefix, ignore_errors=True)  # It is nearly 1 GB.
        self._boot()
        (prefix / "dosdevices/z:").unlink()  # Or /run/flannel would mean the Linux host's.
        self.run("winecfg", "-v", "win10")
        self._give_services_time()
        server.build_dlls(self.compiler, self.drive / "windows/system32")
        self._install(python, wheel)

    def command(self, *arguments):
        # env -C: nsenter leaves the working directory at /, which is on no Windows drive.
        return [*self.host.prefix, "env", "-C", self.drive, self._wine, *arguments]

    def run(self, *arguments, env=None, **options):
        return run(self.command(*arguments), env=self.env | (env or {}), **options)

    def plugin(self, config, env, name=None):
        executable = rf"{self.bin}\{name or config['type']}.exe"
        done = self.run(executable, env=env, input=calls.encode(config), check=False)
        return calls.Answer(done.returncode, done.stdout, done.stderr)

    def begin(self, config, env):
        """A plugin call that is still running."""
        command = self.command(rf"{self.bin}\{config['type']}.exe")
        call = Popen(
            words(command),
            env=self.env | env | {"PATH": PATH},
            stdin=PIPE,
            stdout=DEVNULL,
            stderr=DEVNULL,
        )
        with call.stdin:
            call.stdin.write(calls.encode(config))
        return call

    def kill(self, daemon):
        end(daemon.process)
        daemon.until(daemon.has_closed_its_output)

    @contextmanager
    def holding(self, lock):
        """Yields the function that lets go."""
        self.write(lock, "")
        holder = self.host.daemon(self.command(PYTHON, "-c", LOCK_HOLDER, lock), self.env)
        holder.says("locked")
        release = partial(self.write, "C:/run/release", "")
        yield release
        release()
        assert holder.exit_code() == 0

    def path(self, windows_path):
        return self.drive / windows_path.removeprefix("C:/")

    def write(self, windows_path, content):
        self.path(windows_path).parent.mkdir(parents=True, exist_ok=True)
        self.path(windows_path).write_bytes(content.encode())

    def status(self):
        return json.loads(self.path("C:/run/flannel/subnet.status.json").read_text())

    def state_files(self):
        paths = (path for top in ("var", "run") for path in (self.drive / top).rglob("*"))
        return {
            f"C:/{path.relative_to(self.drive)}": path.read_bytes().decode()
            for path in paths
            if path.is_file() and not path.name.endswith(("lock", ".json", ".json.new", ".jsonl"))
            if not path.name.startswith("pod.")  # Our marks, which upstream does not write.
        }

    def forget_state(self):
        for top in ("var", "run", "etc"):
            shutil.rmtree(self.drive / top, ignore_errors=True)

    def _boot(self):
        # The server and Wine's services stay up, and must not hold any later call's pipes open.
        quiet = {"stdout": DEVNULL, "stderr": DEVNULL}
        wineserver = start([*self.host.prefix, self._server, "-f", "-p"], self.env, **quiet)
        self.host.cleanup.callback(end, wineserver)
        self.host.cleanup.callback(self.host.run, [self._server, "-k"], env=self.env, check=False)
        # Not by asking Wine: two of its programs starting at once can each make a server directory.
        eventually(lambda: self.host.text("ss --unix --listening --no-header src socket"))
        # Any first program boots the prefix. `wineboot -i` would start a second service manager.
        boot = start([*self.host.prefix, self._wine, "cmd", "/c", "exit"], self.env, **quiet)
        assert boot.wait(300) == 0

    def _give_services_time(self):
        """Wine gives a service 10 s to start, and on a busy machine Python can need more."""
        key = r"HKLM\System\CurrentControlSet\Control"
        self.run("reg", "add", key, "/v", "ServicesPipeTimeout", "/d", "120000", "/f")
        for option in ("-k", "-w"):  # The service manager reads that only when it starts.
            self.host.run([self._server, option], env=self.env)
        self._boot()

    def _install(self, python, wheel):
        home = self.drive / "py"
        shutil.copytree(python, home, ignore=lambda at, _: ["lib", "bin"] * (at == str(python)))
        # Run on Linux, conda puts pure-Python packages where Linux would have them.
        for packages in python.glob("lib/python3*/site-packages"):
            shutil.copytree(packages, home / "Lib/site-packages", dirs_exist_ok=True)
        shutil.copytree(installed("wheels"), self.drive / "wheels")
        shutil.copy(wheel, self.drive / "wheels")
        install = ["-m", "pip", "install", "--no-index", r"--find-links=C:\wheels"]
        self.run(PYTHON, *install, rf"C:\wheels\{wheel.name}", timeout=600)
        (home / "Lib/site-packages/sitecustomize.py").write_text(SITECUSTOMIZE)
