"""A host that runs real containerd, kubelet and kube-proxy, with one hand-made image."""

import hashlib
import io
import json
import os
import subprocess
import tarfile
from contextlib import suppress
from pathlib import Path

from tests.support.hosts import Host, Namespace, end, start
from tests.support.tools import GO_PLUGINS, OUR_BIN, eventually, lacking, program

IMAGE = "pyflannel.invalid/sleep:1"
SOCKET = "/run/containerd.sock"
CGROUPS = Path("/sys/fs/cgroup")
# kubelet writes these, and they are the whole machine's. It gets files of its own in their place.
MACHINE_WIDE = {
    "vm/overcommit_memory": 1,
    "vm/panic_on_oom": 0,
    "kernel/panic": 10,
    "kernel/panic_on_oops": 1,
    "kernel/keys/root_maxkeys": 1000000,
    "kernel/keys/root_maxbytes": 25000000,
}
CONTAINERD = """
version = 2
grpc.address = "{socket}"
[plugins."io.containerd.internal.v1.opt"]
path = "/run/opt"
[plugins."io.containerd.grpc.v1.cri"]
sandbox_image = "{image}"
restrict_oom_score_adj = true
disable_apparmor = true
cni.bin_dir = "{directory}/bin"
cni.conf_dir = "{directory}/net.d"
"""
FOR_CTR = """
version = 2
disabled_plugins = ["io.containerd.grpc.v1.cri", "io.containerd.internal.v1.opt"]
"""
KUBELET = {
    "apiVersion": "kubelet.config.k8s.io/v1beta1",
    "kind": "KubeletConfiguration",
    "containerRuntimeEndpoint": f"unix://{SOCKET}",
    "cgroupDriver": "cgroupfs",
    "cgroupsPerQOS": False,
    "enforceNodeAllocatable": [],
    "failSwapOn": False,
    "oomScoreAdj": 0,
    "imageGCHighThresholdPercent": 100,
    "evictionHard": {"memory.available": "1Mi"},
    "resolvConf": "",
    "volumePluginDir": "/var/lib/kubelet/volumeplugins",
    "enableServer": False,
    "authentication": {"webhook": {"enabled": False}},
    "authorization": {"mode": "AlwaysAllow"},
}


class KubeletHost(Host):
    """Has process, cgroup and name spaces too, so that ending its first process ends everything."""

    SPACES = ("-n", "-m", "-p", "-u", "-i", "-C")

    def _hold(self):
        for name in ("containerd", "runc", "kubelet", "kube-proxy", "busybox"):
            program(name)
        (self.directory / "log").mkdir()
        groups = self._make_cgroups()
        script = [
            f"hostname {self.name}",
            "mount --bind run /run; mount --bind lib /var/lib; mount --bind log /var/log",
            f"mount -t sysfs sysfs /sys; mount -t tmpfs tmpfs {CGROUPS}",
        ]
        for controller in groups:
            at = CGROUPS / controller.removeprefix("name=")
            options = f"none,{controller}" if "=" in controller else controller
            script.append(f"mkdir {at}; mount -t cgroup -o {options} cgroup {at}")
        for number, (setting, value) in enumerate(MACHINE_WIDE.items()):
            script.append(
                f"echo {value} >/run/s{number}; mount --bind /run/s{number} /proc/sys/{setting}"
            )
        script.append("mount --make-rshared /; echo; while :; do sleep 3600 & wait; done")
        join = "".join(f"echo $$ >{group}/cgroup.procs; " for group in groups.values())
        self._join = ["sh", "-ec", f'{join}exec "$@"', "-"]
        unshare = ["unshare", *self.SPACES, "--fork", "--mount-proc", "--kill-child"]
        command = [*self._join, *unshare, "sh", "-ec", "\n".join(script)]
        holder = start(command, cwd=self.directory, stdout=subprocess.PIPE)
        self.cleanup.callback(end, holder)
        with holder.stdout:
            assert holder.stdout.readline()
        return int(Path(f"/proc/{holder.pid}/task/{holder.pid}/children").read_text())

    def _make_cgroups(self):
        groups = {}
        for line in Path("/proc/self/cgroup").read_text().splitlines():
            _, controller, ours = line.split(":", 2)
            if controller:
                parent = CGROUPS / controller.removeprefix("name=") / ours.lstrip("/")
                groups[controller] = group = parent / f"pyflannel-{os.getpid()}-{self.name}"
                group.mkdir()
                self.cleanup.callback(eventually, lambda group=group: _removed(group))
                for name in ("cpuset.cpus", "cpuset.mems") if controller == "cpuset" else ():
                    (group / name).write_text((parent / name).read_text())
        return groups or lacking("cgroup v1, which the kubelet test sets its nodes up in")

    def join(self, kubeconfig, conflist):
        directory = self.directory
        (directory / "bin").mkdir()
        self.run([OUR_BIN / "pyflannel", "install", "--plugins-only", f"--bin-dir={directory}/bin"])
        for chained in conflist["plugins"][1:]:
            (directory / "bin" / chained["type"]).symlink_to(GO_PLUGINS / chained["type"])
        (directory / "net.d/10-flannel.conflist").write_text(json.dumps(conflist))
        settings = CONTAINERD.format(socket=SOCKET, image=IMAGE, directory=directory)
        (directory / "containerd.toml").write_text(settings)
        (directory / "kubelet.json").write_text(json.dumps(KUBELET))
        self._service("containerd", f"--config={directory}/containerd.toml").says(
            "successfully booted"
        )
        self.run(f"ctr -a {SOCKET} -n k8s.io images import -", input=_image())
        api = f"--kubeconfig={kubeconfig}"
        # The two zeros leave the machine's conntrack limit and this process's OOM score alone.
        proxy = ["--cluster-cidr=10.244.0.0/16", "--conntrack-max-per-core=0", "--oom-score-adj=0"]
        self._service("kube-proxy", api, *proxy)
        config = f"--config={directory}/kubelet.json"
        return self._service("kubelet", api, config, f"--node-ip={self.address}")

    def start_containerd(self, image):
        """For `ctr` alone, at its usual socket. The image has only `sleep`."""
        (path := self.directory / "containerd.toml").write_text(FOR_CTR)
        self._service("containerd", f"--config={path}").says("successfully booted")
        self.run("ctr images import -", input=_image(image))

    def pod_with(self, address):
        for path in (self.directory / "run/netns").iterdir():
            inside = f"/run/netns/{path.name}"
            pod = Namespace(
                f"/proc/{self.pid}/root{inside}", [*self.prefix, "nsenter", f"--net={inside}"]
            )
            if f"{address}/24" in pod.addresses("eth0"):
                pod.address = address
                return pod
        raise AssertionError(f"no namespace on {self.name} has {address}")

    def _service(self, name, *arguments):
        return self.daemon([*self._join, *self.prefix, program(name), *arguments], {})


def _removed(group):
    for directory, _, _ in os.walk(group, topdown=False):
        with suppress(OSError):
            os.rmdir(directory)
    return not group.exists()


def _tar(files):
    with tarfile.open(fileobj=(packed := io.BytesIO()), mode="w") as archive:
        for name, content in files.items():
            member = tarfile.TarInfo(name)
            member.size, member.mode = len(content), 0o755
            archive.addfile(member, io.BytesIO(content))
    return packed.getvalue()


def _image(name=IMAGE):
    layer = _tar({"sleep": Path(program("busybox")).read_bytes()})
    config = {
        "architecture": {"x86_64": "amd64", "aarch64": "arm64"}[os.uname().machine],
        "os": "linux",
        "config": {"Cmd": ["/sleep", "3600"], "Env": ["PATH=/"]},
        "rootfs": {"type": "layers", "diff_ids": [f"sha256:{hashlib.sha256(layer).hexdigest()}"]},
    }
    manifest = [{"Config": "config.json", "RepoTags": [name], "Layers": ["layer.tar"]}]
    documents = {"config.json": config, "manifest.json": manifest}
    return _tar(
        {"layer.tar": layer, **{name: json.dumps(d).encode() for name, d in documents.items()}}
    )
