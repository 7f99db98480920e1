"""host-local, under any order of calls and torn files, against a dict of who has what."""

import tempfile
from pathlib import Path

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, rule

from tests.support.calls import environment, in_process
from tests.support.properties import repeatable

RANGES = [
    [{"subnet": "10.244.1.0/29", "rangeEnd": "10.244.1.4"}, {"subnet": "10.244.2.0/30"}],
    [{"subnet": "fd00:10:244::/64", "rangeEnd": "fd00:10:244::6", "gateway": "fd00:10:244::3"}],
]
POOLS = [
    ["10.244.1.2", "10.244.1.3", "10.244.1.4", "10.244.2.2"],
    ["fd00:10:244::1", "fd00:10:244::2", "fd00:10:244::4", "fd00:10:244::5", "fd00:10:244::6"],
]
ADDRESSES = [*POOLS[0], *POOLS[1]]
SOURCE_VIP = ("kube-proxy", "source-vip")
# One ID is the start of another, and one container has two interfaces.
OWNERS = [("a", "eth0"), ("a", "eth1"), ("ab", "eth0"), ("b", "eth0"), ("c", "eth0"), SOURCE_VIP]
owners, addresses = st.sampled_from(OWNERS), st.sampled_from(ADDRESSES)


class Ipam(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.directory = tempfile.TemporaryDirectory()
        self.store = Path(self.directory.name, "net")
        self.store.mkdir()
        self.held, self.last = {}, [None, None]

    def teardown(self):
        self.directory.cleanup()

    def call(self, command, owner=OWNERS[0], **more):
        ipam = {"ranges": RANGES, "dataDir": self.directory.name}
        config = {"cniVersion": "1.1.0", "name": "net", "ipam": ipam, **more}
        env = environment(command, owner[0]) | {"CNI_IFNAME": owner[1]}
        return in_process("host-local", env, config)

    def held_by(self, owner):
        return [address for address in ADDRESSES if self.held.get(address) == owner]

    def files(self):
        paths = (self.store / address for address in ADDRESSES)
        return {path.name: path.read_bytes() for path in paths if path.exists()}

    def next_in(self, index):
        """Round robin, and an ownerless file's address only when there is no other."""
        pool, files = POOLS[index], self.files()
        start = pool.index(self.last[index]) + 1 if self.last[index] else 0
        free = [address for address in pool[start:] + pool[:start] if address not in self.held]
        return min(free, key=files.__contains__, default=None)

    def expect_add(self, owner, wanted, **more):
        answer = self.call("ADD", owner, **more)
        if None in wanted:
            answer.error(11)
            return
        assert [ip["address"].partition("/")[0] for ip in answer.ok()["ips"]] == wanted
        if not self.held_by(owner):
            self.held |= dict.fromkeys(wanted, owner)
            self.last = wanted

    @rule(several=st.lists(owners, min_size=1, max_size=4))
    def add(self, several):
        for owner in several:
            self.expect_add(owner, self.held_by(owner) or [self.next_in(0), self.next_in(1)])

    @rule(owner=owners, address=st.sampled_from(POOLS[0]))
    def add_with_a_request(self, owner, address):
        request = {"runtimeConfig": {"ips": [address]}}
        if self.held_by(owner) and address not in self.held_by(owner):
            self.call("ADD", owner, **request).error(7)
        elif address in self.held or address not in self.files():
            fresh = [None if address in self.held else address, self.next_in(1)]
            self.expect_add(owner, self.held_by(owner) or fresh, **request)

    @rule(owner=owners)
    def delete(self, owner):
        self.call("DEL", owner).ok()
        self.held = {address: its for address, its in self.held.items() if its != owner}

    @rule(keep=st.lists(owners))
    def collect(self, keep):
        valid = [{"containerID": container, "ifname": ifname} for container, ifname in keep]
        self.call("GC", **{"cni.dev/valid-attachments": valid}).ok()
        self.held = {a: owner for a, owner in self.held.items() if owner in (*keep, SOURCE_VIP)}

    @rule(owner=owners)
    def check(self, owner):
        answer = self.call("CHECK", owner)
        answer.ok() if self.held_by(owner) else answer.error(100)

    @rule(address=addresses, content=st.sampled_from([b"", bytes(70)]))
    def lose_power_during_an_add(self, address, content):
        if address not in self.held:
            (self.store / address).write_bytes(content)

    @rule(index=st.sampled_from([0, 1]), content=st.sampled_from([b"", b"\xff", b"192.0.2.1"]))
    def garble_the_cursor(self, index, content):
        (self.store / f"last_reserved_ip.{index}").write_bytes(content)
        self.last[index] = None

    @invariant()
    def the_files_say_who_has_what(self):
        owned = {name: content for name, content in self.files().items() if any(content)}
        assert owned == {a: "\r\n".join(owner).encode() for a, owner in self.held.items()}

    @invariant()
    def status_says_whether_an_add_can_work(self):
        answer = self.call("STATUS")
        answer.ok() if self.next_in(0) and self.next_in(1) else answer.error(50)


TestIpam = Ipam.TestCase
TestIpam.settings = settings(repeatable, max_examples=40, stateful_step_count=30)
