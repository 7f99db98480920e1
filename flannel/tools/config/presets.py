"""Where each distribution keeps things, and what it runs itself. Read from their sources."""

from typing import NamedTuple


class Layout(NamedTuple):
    """A preset on one system. Paths are absolute, and spelled as that system spells them."""

    bin_dir: str
    conf_dir: str
    conflist_name: str
    net_conf_path: str | None  # None when the distribution's daemon cannot be given ours.
    subnet_file: str
    kubeconfig: str  # The daemon's. Ours uses kubelet's, which renews itself.
    kubelet_kubeconfig: str | None = None  # If it is another. It may read Services.
    drop_in: str | None = None  # The distribution's own setting that names net_conf_path.
    notes: tuple[str, ...] = ()


class Preset(NamedTuple):
    name: str
    cluster_cidr: str
    service_cidr: str  # Empty for a site with no Kubernetes.
    linux: Layout
    windows: Layout
    runs_daemon: bool = False  # The distribution does, so pyflannel must not.
    # The plugins after flannel, on Linux. Where Go's flannel may come back, it needs portmap.
    chained: tuple[str, ...] = ()

    @property
    def has_kubernetes(self) -> bool:
        return bool(self.service_cidr)

    def on(self, *, windows: bool) -> Layout:
        return self.windows if windows else self.linux


def _on_drive_c(linux: Layout) -> Layout:
    paths = {name: path for name, path in linux._asdict().items() if str(path).startswith("/")}
    return linux._replace(**{name: "C:" + path.replace("/", "\\") for name, path in paths.items()})


_STANDARD = Layout(
    bin_dir="/opt/cni/bin",
    conf_dir="/etc/cni/net.d",
    conflist_name="10-flannel.conflist",
    net_conf_path="/etc/kube-flannel/net-conf.json",
    subnet_file="/run/flannel/subnet.env",
    kubeconfig="/etc/kubernetes/kubelet.conf",
)
_KOPS = _STANDARD._replace(
    kubeconfig="/var/lib/kubelet/kubeconfig",
    notes=("the cluster needs `--networking cni`: kops's own flannel is fixed at VNI 1",),
)
# k3s rewrites 10-flannel.conflist at each start, and RKE2 that or 07-flannel.conflist. The runtime
# takes the first by name, so ours goes beside them.
_FIRST = "05-pyflannel.conflist"
_K3S = _STANDARD._replace(
    bin_dir="/var/lib/rancher/k3s/data/cni",
    conf_dir="/var/lib/rancher/k3s/agent/etc/cni/net.d",
    conflist_name=_FIRST,
    kubeconfig="/var/lib/rancher/k3s/agent/k3scontroller.kubeconfig",
    kubelet_kubeconfig="/var/lib/rancher/k3s/agent/kubelet.kubeconfig",
    drop_in="/etc/rancher/k3s/config.yaml.d/50-pyflannel.yaml",
    notes=(
        "k3s runs flannel's daemon and kube-proxy itself; restart it to read net-conf.json",
        "install after k3s's first start, and after each upgrade: both put Go's plugins in place",
    ),
)
_RKE2 = _STANDARD._replace(
    conflist_name=_FIRST,
    net_conf_path=None,
    kubeconfig="/var/lib/rancher/rke2/agent/rke2controller.kubeconfig",
    kubelet_kubeconfig="/var/lib/rancher/rke2/agent/kubelet.kubeconfig",
    notes=(
        "the servers need `cni: flannel`; RKE2 then runs flannel's daemon and kube-proxy itself",
        "its chart copies Go's plugins back whenever its pod starts, so Linux nodes are best left "
        "to it; to replace it, set `cni: none` and use --preset=kubeadm with RKE2's ranges",
    ),
)
_RKE2_WINDOWS = _on_drive_c(_RKE2)._replace(
    bin_dir=r"C:\var\lib\rancher\rke2\bin",
    conf_dir=r"C:\var\lib\rancher\rke2\agent\etc\cni",
    notes=(
        _RKE2.notes[0],
        "install after RKE2's first start, and after each upgrade: both put Go's plugins in place",
    ),
)
# `ctr run --cni` does not read containerd's config.toml, and looks only in these directories.
_EDGE_WINDOWS = _on_drive_c(_STANDARD)._replace(
    bin_dir=r"C:\Program Files\containerd\cni\bin", conf_dir=r"C:\Program Files\containerd\cni\conf"
)

PRESETS = {
    preset.name: preset
    for preset in (
        # kubeadm has no default for pods; this is the one in flannel's own manifest.
        Preset("kubeadm", "10.244.0.0/16", "10.96.0.0/12", _STANDARD, _on_drive_c(_STANDARD)),
        Preset(
            "k3s",
            "10.42.0.0/16",
            "10.43.0.0/16",
            _K3S,
            _on_drive_c(_K3S),
            runs_daemon=True,
            chained=("portmap", "bandwidth"),
        ),
        Preset(
            "rke2",
            "10.42.0.0/16",
            "10.43.0.0/16",
            _RKE2,
            _RKE2_WINDOWS,
            runs_daemon=True,
            chained=("portmap",),
        ),
        Preset("kops", "100.96.0.0/11", "100.64.0.0/13", _KOPS, _on_drive_c(_KOPS)),
        Preset("edge", "10.244.0.0/16", "", _STANDARD, _EDGE_WINDOWS),
    )
}
