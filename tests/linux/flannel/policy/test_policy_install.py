"""NetworkPolicy through install, doctor, a rollback and uninstall, with real systemd."""

from tests.linux.flannel.tools.test_install import another_version
from tests.support.doctor import Report
from tests.support.policy_lab import reader_kubeconfig
from tests.support.systemd import SystemdHost
from tests.support.tools import eventually


def test_it_is_turned_on_remembered_turned_off_and_removed(make_host, cluster, tmp_path):
    def is_enforcing():
        return "pyflannel-policy" in node.rules()

    def doctor():
        done = node.pyflannel("doctor", "--json", check=False)
        return Report(done.returncode, done.stdout)

    node = make_host("n1", 11, SystemdHost).boot()
    cluster.add_node("n1", "10.244.1.0/24")
    node.add_go_plugins("portmap", "loopback")
    node.put("/etc/flannel.conf", cluster.kubeconfig.read_text())
    node.put("/etc/policy.conf", reader_kubeconfig(cluster, tmp_path).read_text())
    before, install = node.snapshot(), ["install", "--kubeconfig=/etc/flannel.conf"]

    refused = node.pyflannel(*install, "--network-policy", check=False)
    assert b"list and watch pods, namespaces, networkpolicies" in refused.stderr
    assert (refused.returncode, node.snapshot()) == (1, before)

    env = {"SYSTEMCTL_INSTALL_CLIENT_SIDE": "1"}
    node.run([*another_version(tmp_path, 1), *install], env=env)
    node.pyflannel(*install, "--network-policy=/etc/policy.conf")
    eventually(is_enforcing, 60)
    assert b"nothing to do" in node.pyflannel(*install).stdout
    assert b"turn it off first" in node.pyflannel("install", "--rollback", check=False).stderr

    assert "policy-enforcer" in doctor().codes("ok")
    node.run("iptables -N KUBE-ROUTER-FORWARD")
    assert "kube-router" in doctor().said("warn", "policy-enforcer")
    node.run("iptables -X KUBE-ROUTER-FORWARD")

    node.pyflannel("install", "--no-network-policy")
    eventually(lambda: not is_enforcing(), 60)
    node.pyflannel("install", "--network-policy")  # The kubeconfig is remembered.
    eventually(is_enforcing, 60)

    node.pyflannel("uninstall", "--keep-network")
    assert not is_enforcing()
    assert node.text("find /run/flannel /var/lib -name '*policy*'") == ""
