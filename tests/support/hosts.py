"""Machines made of namespaces, on a LAN that is itself the test run's private namespace."""

import ctypes
import http.client
import json
import os
import re
import shlex
import signal
import socket
import subprocess
import threading
from contextlib import ExitStack, closing, contextmanager
from ipaddress import ip_network

from cni.subnet_env import SubnetEnv
from tests.support import calls
from tests.support.tools import GO_PLUGINS, OUR_BIN, PATH, ROOT, eventually, lacking, program
from vxlan import netns

LAN_ADDRESS = "192.0.2.1"
CLONE_NEWNET, CLONE_NEWNS = 0x40000000, 0x20000
MIXED_NET_CONF = {
    "Network": "10.244.0.0/16",
    "Backend": {"Type": "vxlan", "VNI": 4096, "Port": 4789},
}
DUAL_STACK = {"EnableIPv6": True, "IPv6Network": "fd00:10:244::/48"}
WITHOUT_TIMER = """
import sys
from flannel.cli import flanneld
from flannel.daemon import loop
loop.RESYNC_SECONDS = 3600
sys.exit(flanneld.main())
"""


def enter_private_lan():
    """Move this process into new namespaces, away from the machine's network and node files."""
    for name in ("ip", "nft", "ping", "nsenter", "setpriv", "sysctl"):
        program(name)
    if ROOT.resolve().is_relative_to("/run") or ROOT.resolve().is_relative_to("/var/lib"):
        lacking("a checkout outside /run and /var/lib, which each test host covers with its own")
    if ctypes.CDLL(None).unshare(CLONE_NEWNET | CLONE_NEWNS):
        lacking("root, to make network namespaces")
    run("mount --make-rprivate /")
    for directory in ("/run", "/var/lib"):
        run(f"mount -t tmpfs -o mode=755 none {directory}")
    run("ip link set lo up")
    run("ip link add lan address 02:00:00:00:00:01 up type bridge")
    run(f"ip addr add {LAN_ADDRESS}/24 dev lan")
    run("ip addr add 2001:db8::1/64 dev lan nodad")
    run("ip addr add 198.51.100.254/24 dev lan")  # A second LAN, to which this namespace routes.
    run("sysctl -w net.ipv4.conf.lan.forwarding=1")
    run("sysctl -w net.ipv4.conf.all.send_redirects=0 net.ipv4.conf.lan.send_redirects=0")


def words(command):
    return shlex.split(command) if isinstance(command, str) else [str(word) for word in command]


def run(command, *, check=True, env=None, timeout=120, **options):
    if "input" not in options:
        options["stdin"] = subprocess.DEVNULL
    env = {"PATH": PATH, **(env or {})}
    done = subprocess.run(words(command), capture_output=True, env=env, timeout=timeout, **options)
    assert not check or done.returncode == 0, (command, done.stdout, done.stderr)
    return done


def start(command, env=None, **options):
    """A process that cannot outlive the test run."""
    command = ["setpriv", "--pdeathsig=KILL", *words(command)]
    env = {"PATH": PATH, **(env or {})}
    return subprocess.Popen(command, env=env, stdin=subprocess.DEVNULL, **options)


def end(process):
    process.kill()
    process.wait()


class Namespace:
    address = None

    def __init__(self, path, prefix):
        self._path, self.prefix = path, prefix

    def run(self, command, **options):
        return run([*self.prefix, *words(command)], **options)

    def text(self, command):
        return self.run(command).stdout.decode()

    def ip(self, command):
        return json.loads(self.text(f"ip -json -details {command}") or "[]")

    def links(self):
        return {link["ifname"]: link for link in self.ip("link")}

    def addresses(self, link):
        held = (a for row in self.ip(f"addr show dev {link}") for a in row["addr_info"])
        return {f"{a['local']}/{a['prefixlen']}" for a in held if a["scope"] == "global"}

    def routes(self, family="-4"):
        return {route["dst"]: route.get("gateway") for route in self.ip(f"{family} route")}

    def pings(self, address, size=100):
        command = f"ping -c1 -W1 -M do -s {size - 28} {address}"
        return self.run(command, check=False).returncode == 0

    @contextmanager
    def entered(self):
        with netns.opened(self._path) as namespace, netns.entered(namespace):
            yield

    def socket(self, kind, family=socket.AF_INET):
        with self.entered():
            opened = socket.socket(family, kind)
        opened.settimeout(3)
        return opened


class Pod(Namespace):
    def __init__(self, host, name):
        host.run(f"ip netns add {name}")
        self.name, self.netns = name, f"/run/netns/{name}"
        prefix = [*host.prefix, "nsenter", f"--net={self.netns}"]
        super().__init__(f"/proc/{host.pid}/root{self.netns}", prefix)


class Host(Namespace):
    """Has its own /run and /var/lib, so that every default path can be used as it is."""

    SPACES = ("-n", "-m")
    bin = OUR_BIN  # Where its runtime finds our plugins.

    def __init__(self, name, address, directory):
        self.name, self.address, self.directory = name, address, directory
        self.cleanup = ExitStack()
        for folder in ("run", "lib", "net.d"):
            (directory / folder).mkdir(parents=True)
        self.addresses_by_family, self.pid = {4: address}, self._hold()
        super().__init__(f"/proc/{self.pid}/ns/net", ["nsenter", "-t", str(self.pid), *self.SPACES])
        run(f"ip link add {name} master lan up type veth peer eth0 netns {self.pid}")
        self.cleanup.callback(run, f"ip link del {name}")
        run("ip neigh flush dev lan")  # An earlier host may have had this address.
        batch = f"link set lo up\nlink set eth0 up\naddr add {address}/24 dev eth0\n"
        self.run("ip -batch -", input=f"{batch}route add default via {LAN_ADDRESS}\n".encode())
        self.subnet_file = directory / "run/flannel/subnet.env"

    def _hold(self):
        """Starts the process that keeps the namespaces alive, and returns its ID."""
        script = "mount --bind run /run; mount --bind lib /var/lib; echo; exec sleep infinity"
        command = ["unshare", *self.SPACES, "sh", "-ec", script]
        holder = start(command, cwd=self.directory, stdout=subprocess.PIPE)
        self.cleanup.callback(end, holder)
        with holder.stdout:
            assert holder.stdout.readline()
        return holder.pid

    def add_ipv6(self):
        self.addresses_by_family[6] = f"2001:db8::{self.address.rpartition('.')[2]}"
        self.run("sysctl -w net.ipv6.conf.default.accept_dad=0")  # It only delays a test.
        self.run(f"ip addr add {self.addresses_by_family[6]}/64 dev eth0 nodad")
        self.run("ip route add default via 2001:db8::1")

    def move_to_another_lan(self, address):
        self.address = self.addresses_by_family[4] = address
        self.run("ip -4 addr flush dev eth0")
        self.run(f"ip addr add {address}/24 dev eth0")
        self.run("ip route add default via 198.51.100.254")

    def status(self):
        return json.loads(self.subnet_file.with_name("subnet.status.json").read_text())

    def write_previous_lease(self, *subnets):
        networks = {4: MIXED_NET_CONF["Network"], 6: DUAL_STACK["IPv6Network"]}
        held = list(map(ip_network, subnets))
        lease = SubnetEnv([ip_network(networks[each.version]) for each in held], held, 1450, True)
        self.write_subnet_env(lease.render().decode())

    def write_subnet_env(self, content=calls.SUBNET_ENV):
        self.subnet_file.parent.mkdir(exist_ok=True)
        self.subnet_file.write_text(content)

    def reservations(self, network="cbr0"):
        return calls.reservations(self.directory / "lib/cni/networks" / network)

    def leftovers(self):
        veths = [name for name in self.links() if name.startswith("veth")]
        return [*veths, *self.reservations(), *self.directory.glob("lib/cni/flannel/*")]

    def rules(self, *options):
        """Without the time that the tunnel's filter has left."""
        return re.sub(
            r" expires \w+", "", self.text(["nft", "--stateless", *options, "list", "ruleset"])
        )

    def pod(self, name):
        return Pod(self, name)

    def plugin(self, command, config, pod=None, directory=None, **env):
        where = (pod.name, pod.netns) if pod else ()
        env = calls.environment(command, *where, CNI_PATH=str(GO_PLUGINS)) | env
        executable = [(directory or self.bin) / config["type"]]
        done = self.run(executable, env=env, input=calls.encode(config), check=False)
        return calls.Answer(done.returncode, done.stdout, done.stderr)

    def attach(self, name, config):
        pod = self.pod(name)
        pod.address = self.plugin("ADD", config, pod).address()
        return pod

    def cnitool(self, verb, config, pod, capabilities=None):
        program(GO_PLUGINS / "portmap")
        name = "10-test.conflist" if "plugins" in config else "10-test.conf"
        (self.directory / "net.d" / name).write_text(json.dumps(config))
        env = {
            "CNI_PATH": f"{self.bin}{os.pathsep}{GO_PLUGINS}",
            "NETCONFPATH": str(self.directory / "net.d"),
            "CAP_ARGS": json.dumps(capabilities or {}),
        }
        done = self.run([program("cnitool"), verb, config["name"], pod.netns], env=env, check=False)
        return calls.Answer(done.returncode, done.stdout, done.stderr)

    def flanneld(self, *arguments, net_conf=None, timer=True, **env):
        path = self.directory / "net-conf.json"
        path.write_text(json.dumps(net_conf or MIXED_NET_CONF))
        program = [OUR_BIN / "flanneld"] if timer else [OUR_BIN / "python", "-c", WITHOUT_TIMER]
        command = [*self.prefix, *program, f"--net-config-path={path}", *arguments]
        return self.daemon(command, {"NODE_NAME": self.name, **env})

    def serve(self):
        return self.daemon([*self.prefix, OUR_BIN / "pyflannel", "serve"], {}).says("serving")

    def daemon(self, command, env):
        daemon = Daemon(command, env)
        self.cleanup.callback(end, daemon.process)
        return daemon

    def peers(self, device="flannel.4096"):
        """The VTEP's routes, neighbours and FDB entries, as iproute2 shows them."""
        fdb = json.loads(self.text(f"bridge -json fdb show dev {device}"))
        return (
            {r["dst"]: (r.get("gateway"), r["flags"]) for r in self.ip(f"route show dev {device}")},
            {n["dst"]: n["lladdr"] for n in self.ip(f"neigh show nud permanent dev {device}")},
            {entry["mac"]: entry["dst"] for entry in fdb},
        )


def entries(*peers):
    """What `Host.peers` should be for these (subnet, public IP, MAC)."""
    return (
        {subnet: (subnet.split("/")[0], ["onlink"]) for subnet, _, _ in peers},
        {subnet.split("/")[0]: mac for subnet, _, mac in peers},
        {mac: public_ip for _, public_ip, mac in peers},
    )


class Daemon:
    def __init__(self, command, env):
        self.process = start(command, env, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
        self._lines = []
        self._reader = threading.Thread(target=self._read, daemon=True)
        self._reader.start()

    def _read(self):
        with self.process.stdout as output:
            for line in output:
                self._lines.append(line.decode(errors="replace"))

    def log(self):
        return "".join(self._lines)

    def has_closed_its_output(self):
        return not self._reader.is_alive()

    def until(self, condition, seconds=30):
        return eventually(condition, seconds, self.log)

    def says(self, text):
        self.until(lambda: text in self.log())
        return self

    def ready(self):
        return self.says("INFO ready")

    def exit_code(self):
        return self.process.wait(30)

    def stop(self):
        self.process.terminate()
        return self.exit_code()


def source_seen(client, server, *, via=None, port=0, kind=socket.SOCK_STREAM):
    """Talk with a server, at `via` if given. Returns the client's address as it sees it."""
    family = socket.AF_INET6 if ":" in server.address else socket.AF_INET
    with server.socket(kind, family) as listener, client.socket(kind, family) as caller:
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind((server.address, port))
        if kind == socket.SOCK_STREAM:
            listener.listen()
        caller.connect(via or listener.getsockname())
        caller.send(b"hello")
        if kind == socket.SOCK_STREAM:
            connection, source = listener.accept()
            with connection:
                connection.send(connection.recv(5))
        else:
            message, source = listener.recvfrom(5)
            listener.sendto(message, source)
        assert caller.recv(5) == b"hello"
        return source[0]


@contextmanager
def losing_nothing(host, client, server):
    ping = host.daemon(
        [*client.prefix, "ping", "-n", "-i", "0.01", "-w", "120", server.address], {}
    )
    ping.says("icmp_seq=5 ")
    yield
    ping.says(f"icmp_seq={ping.log().count('icmp_seq') + 20} ")
    ping.process.send_signal(signal.SIGINT)
    ping.until(ping.has_closed_its_output)
    answered = [int(number) for number in re.findall(r"bytes from .* icmp_seq=(\d+)", ping.log())]
    assert sorted(answered) == list(range(1, len(answered) + 1))


def http_get(host, port, path, loopback="127.0.0.1"):
    """The status and body of an answer from the host's loopback."""
    with host.entered():
        connection = http.client.HTTPConnection(loopback, port, timeout=10)
        connection.connect()
    with closing(connection):
        connection.request("GET", path)
        response = connection.getresponse()
        return response.status, response.read().decode()
