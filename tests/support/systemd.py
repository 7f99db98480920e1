"""A host with its own /etc and /opt, for `pyflannel install` to write to."""

from tests.support.hosts import Host
from tests.support.kubelet import KubeletHost
from tests.support.tools import GO_PLUGINS, OUR_BIN, program

PLACES = "/etc/cni /etc/kube-flannel /etc/systemd/system /opt/cni /run/flannel /var/lib"


class _Installable:
    bin = "/opt/cni/bin"

    def __init__(self, *arguments):
        super().__init__(*arguments)
        for top in ("etc", "opt"):
            upper, work = (self.directory / f"{top}.{part}" for part in ("upper", "work"))
            self.run(["mkdir", upper, work])
            options = f"lowerdir=/{top},upperdir={upper},workdir={work}"
            self.run(f"mount -t overlay overlay -o {options} /{top}")
        self.run("rm -rf /etc/cni /etc/containerd /etc/kube-flannel /etc/kubernetes /opt/cni")

    def pyflannel(self, *arguments, **options):
        # systemctl would otherwise have the manager enable units, and ours is a user's.
        env = {"SYSTEMCTL_INSTALL_CLIENT_SIDE": "1"}
        return self.run([OUR_BIN / "pyflannel", *arguments], env=env, **options)

    def put(self, path, content):
        self.run(["install", "-D", "/dev/stdin", path], input=content.encode())

    def add_go_plugins(self, *names):
        self.run(["install", "-D", "-t", self.bin, *(program(GO_PLUGINS / n) for n in names)])

    def snapshot(self):
        listing = f"find {PLACES} -printf '%p %m %l\\n' -type f -exec md5sum {{}} +"
        files = sorted(self.run(listing, check=False).stdout.decode().splitlines())
        return files, sorted(self.links()), self.routes(), self.rules()


class UnbootedHost(_Installable, Host):
    pass


class SystemdHost(_Installable, KubeletHost):
    """A user's systemd, where systemctl looks for the system's: that one would tune the kernel."""

    def boot(self):
        self.run("mkdir -p /run/systemd/system")
        env = {
            "XDG_RUNTIME_DIR": "/run",
            "SYSTEMD_UNIT_PATH": "/etc/systemd/system:/usr/lib/systemd/user",
            "SYSTEMD_LOG_TARGET": "console",
        }
        command = [*self._join, *self.prefix, program("/lib/systemd/systemd"), "--user"]
        manager = self.daemon([*command, "--unit=basic.target"], env)
        manager.until(
            lambda: not self.run("systemctl is-active basic.target", check=False).returncode
        )
        return self
