"""flanneld and the store on a real etcd."""

import json
import shutil
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from ipaddress import ip_address

import pytest

import flannel
from tests.support.etcd import PREFIX, Etcd, value
from tests.support.hosts import DUAL_STACK, LAN_ADDRESS, MIXED_NET_CONF, entries, run

PEER = ("10.244.200.0/24", "192.0.2.12", "02:00:00:00:00:02")
OTHER = ("10.244.201.0/24", "192.0.2.13", "02:00:00:00:00:03")
OWN = "10.244.1.0-24"
ONE_SUBNET = MIXED_NET_CONF | {"SubnetMin": "10.244.1.0", "SubnetMax": "10.244.1.0"}
ADDRESS = [ip_address("192.0.2.11")]


def put_peer(etcd, subnet, *rest):
    etcd.put(subnet.replace("/", "-"), value(*rest))


@pytest.fixture
def daemon(etcd, node):
    etcd.configure(ONE_SUBNET)
    put_peer(etcd, *PEER)
    return node.flanneld(etcd.flag).ready()


def test_it_waits_for_its_config_and_a_restart_keeps_the_lease(etcd, node):
    daemon = node.flanneld(f"--etcd-endpoints=http://{LAN_ADDRESS}:1,{etcd.url}")
    daemon.says(f"waiting for etcd to have the key {PREFIX}/config")
    assert "waiting for etcd" in node.status()["error"]
    etcd.configure(MIXED_NET_CONF)
    daemon.ready().stop()
    (name,), before = etcd.entries(), etcd.entries()
    assert 86000 < etcd.seconds_left(name) <= 86400
    node.subnet_file.unlink()
    node.run("ip link del flannel.4096")
    node.flanneld(etcd.flag).ready()
    assert etcd.entries() == before
    assert node.links()["flannel.4096"]["address"] in etcd.leases()[name]


def test_every_lease_in_one_reply_is_seen_and_a_bad_one_harms_no_other(daemon, etcd, node):
    puts = [f"put {PREFIX}/subnets/10.244.9.0-24 {{", f"put {PREFIX}/subnets/junk 1"]
    puts.append(f"put {PREFIX}/subnets/10.244.201.0-24 {json.dumps(json.dumps(value(*OTHER[1:])))}")
    puts.append(f"del {PREFIX}/subnets/10.244.200.0-24")
    etcd.ctl("txn", input="\n".join(["", *puts, "", "", ""]).encode())
    daemon.until(lambda: node.peers() == entries(OTHER))
    daemon.until(lambda: list(node.status()["peers"]["faults"]) == ["10.244.9.0-24", "junk"])


def test_an_outage_prunes_nothing(daemon, etcd, node):
    etcd.kill()
    daemon.until(lambda: "etcd at" in node.status()["error"])
    node.run("ip route flush dev flannel.4096")
    daemon.until(lambda: node.peers() == entries(PEER))
    etcd.start()
    put_peer(etcd, *OTHER)
    daemon.until(lambda: node.peers() == entries(PEER, OTHER) and node.status()["ready"])


def test_deleting_its_key_stops_it_and_removes_nothing(daemon, etcd, node):
    etcd.delete(OWN)
    assert daemon.says(f"{OWN} has been deleted").exit_code() == 1
    assert node.peers() == entries(PEER)


def test_a_lease_near_its_end_is_renewed_and_a_reservation_never_expires(daemon, etcd, node):
    published = etcd.leases()[OWN]
    etcd.put(OWN, published, seconds=3602)  # The margin is an hour.
    daemon.says("renewed the lease")
    assert (etcd.seconds_left(OWN) > 86000, etcd.leases()[OWN]) == (True, published)
    daemon.stop()
    etcd.delete(OWN)
    etcd.put("10.244.77.0-24", {"PublicIP": node.address})
    node.flanneld(etcd.flag).ready()
    assert "10.244.77.1/24" in node.subnet_file.read_text()
    assert (etcd.seconds_left("10.244.77.0-24"), "VtepMAC" in etcd.leases()["10.244.77.0-24"]) == (
        None,
        True,
    )


def test_a_lease_that_no_longer_fits_is_given_up_and_a_full_pool_is_named(etcd):
    etcd.configure(ONE_SUBNET)
    etcd.put("10.244.5.0-24", value("192.0.2.11"), seconds=600)
    assert flannel.EtcdStore([etcd.url]).acquire(ADDRESS) == OWN
    assert list(etcd.leases()) == [OWN]
    with pytest.raises(flannel.FlannelError, match=r"every subnet from 10\.244\.1\.0/24"):
        flannel.EtcdStore([etcd.url]).acquire([ip_address("192.0.2.12")])


def test_nodes_that_start_together_share_no_subnet_of_either_family(etcd):
    etcd.configure(MIXED_NET_CONF | DUAL_STACK | {"SubnetMax": "10.244.12.0"})

    def acquire(number):
        addresses = [ip_address(f"192.0.2.{number}"), ip_address(f"2001:db8::{number}")]
        return flannel.EtcdStore([etcd.url]).acquire(addresses).split("&")

    with ThreadPoolExecutor(12) as pool:
        ipv4, ipv6 = zip(*pool.map(acquire, range(20, 32)), strict=True)
    assert (len(set(ipv4)), len(set(ipv6))) == (12, 12)
    assert len(etcd.ctl("lease", "list")["leases"]) == 12


def test_after_compaction_it_lists_again(etcd):
    store = flannel.EtcdStore([etcd.url])
    watch = store.watch()
    assert next(watch) == flannel.Update({}, is_complete=True)
    put_peer(etcd, *PEER)
    etcd.ctl("compact", etcd.ctl("put", "other", "key")["header"]["revision"])
    assert not any(update.leases for update in watch)
    assert list(next(store.watch()).leases) == ["10.244.200.0-24"]


def test_a_quiet_watch_is_opened_again_without_losing_its_place(etcd, monkeypatch):
    monkeypatch.setattr("flannel.clients.http.QUIET_SECONDS", 0.2)
    watch, began = flannel.EtcdStore([etcd.url]).watch(), time.monotonic()
    assert [next(watch).is_complete for _ in range(4)] == [True, False, False, False]
    assert time.monotonic() - began > 0.4
    put_peer(etcd, *PEER)
    assert list(next(update for update in watch if update.leases).leases) == ["10.244.200.0-24"]


def test_it_moves_to_another_endpoint(etcd, node):
    with ExitStack() as cleanup:
        proxy = node.daemon(
            [
                "etcd",
                "gateway",
                "start",
                f"--endpoints={LAN_ADDRESS}:{etcd.port}",
                f"--listen-addr={LAN_ADDRESS}:23700",
            ],
            {},
        )
        cleanup.callback(proxy.process.kill)
        proxy.says("ready to proxy")
        etcd.configure(ONE_SUBNET)
        daemon = node.flanneld(f"--etcd-endpoints=http://{LAN_ADDRESS}:23700,{etcd.url}").ready()
    put_peer(etcd, *PEER)
    daemon.until(lambda: node.peers() == entries(PEER))


@pytest.fixture
def secure(lan, tmp_path):
    for name, subject in (("server", "/CN=etcd"), ("client", "/O=flannel")):
        run(
            f"openssl req -x509 -newkey rsa:2048 -nodes -days 2 -subj {subject} -addext "
            f"subjectAltName=IP:{LAN_ADDRESS} -keyout {name}.key -out {name}.crt",
            cwd=tmp_path,
        )
    trusted = tmp_path / "trusted.crt"
    trusted.write_text(
        "".join((tmp_path / f"{name}.crt").read_text() for name in ("server", "client"))
    )
    files = {"cafile": "server.crt", "certfile": "client.crt", "keyfile": "client.key"}
    files = {key: str(tmp_path / name) for key, name in files.items()}
    server = [f"--cert-file={tmp_path}/server.crt", f"--key-file={tmp_path}/server.key"]
    server += ["--client-cert-auth", f"--trusted-ca-file={trusted}", "--bcrypt-cost=4"]
    ctl = [
        f"--cacert={files['cafile']}",
        f"--cert={files['certfile']}",
        f"--key={files['keyfile']}",
    ]
    with ExitStack() as cleanup:
        etcd = Etcd(tmp_path, cleanup, *server, scheme="https", ctl_flags=ctl)
        etcd.configure(ONE_SUBNET)
        for command in ("user add root:s3cret", "user grant-role root root", "auth enable"):
            etcd.ctl(*command.split())
        yield etcd, files


def test_tls_and_a_password(secure, node):
    etcd, files = secure
    flags = [
        etcd.flag,
        *(f"--etcd-{key}={path}" for key, path in files.items()),
        "--etcd-username=root",
    ]
    refused = node.flanneld(*flags, FLANNELD_ETCD_PASSWORD="wr0ng").says("authentication failed")
    refused.stop()
    assert "wr0ng" not in refused.log() + json.dumps(node.status())
    daemon = node.flanneld(*flags, FLANNELD_ETCD_PASSWORD="s3cret").ready()
    etcd.kill()  # Its tokens go with it.
    etcd.start()
    lease = json.dumps(value(*PEER[1:]))
    etcd.ctl("--user=root:s3cret", "put", f"{PREFIX}/subnets/10.244.200.0-24", lease)
    daemon.until(lambda: node.peers() == entries(PEER))
    with pytest.raises(flannel.FlannelError, match="certificate verify failed"):
        flannel.EtcdStore([etcd.url]).net_conf()


def test_it_logs_in_again_once_a_change_of_users_has_outdated_its_token(lan, tmp_path):
    run("openssl genrsa -out key 2048", cwd=tmp_path)
    signed = f"--auth-token=jwt,priv-key={tmp_path}/key,sign-method=RS256"
    with ExitStack() as cleanup:
        etcd = Etcd(tmp_path, cleanup, signed, "--bcrypt-cost=4")
        etcd.configure(ONE_SUBNET)
        for command in ("user add root:s3cret", "user grant-role root root", "auth enable"):
            etcd.ctl(*command.split())
        store = flannel.EtcdStore([etcd.url], username="root", password="s3cret")
        store.net_conf()
        etcd.ctl("--user=root:s3cret", "user", "add", "other:password")
        assert store.net_conf() == ONE_SUBNET


def test_an_etcd_that_has_gone_back_in_time_is_listed_again(etcd, tmp_path, monkeypatch):
    monkeypatch.setattr("flannel.clients.http.QUIET_SECONDS", 0.3)
    put_peer(etcd, *PEER)
    watch = flannel.EtcdStore([etcd.url]).watch()
    assert next(watch).leases
    etcd.kill()
    shutil.rmtree(tmp_path / f"etcd{etcd.port}")  # As if restored from its first moment.
    etcd.start()
    etcd.entries()  # It has a leader by now.
    assert next(watch, "ended") == "ended"


def test_a_user_name_does_no_harm_where_authentication_is_off(etcd):
    etcd.configure(ONE_SUBNET)
    assert flannel.EtcdStore([etcd.url], username="u", password="p").net_conf() == ONE_SUBNET


def test_a_lease_that_was_lost_while_out_of_touch_is_not_taken_back(etcd):
    etcd.configure(ONE_SUBNET)
    store = flannel.EtcdStore([etcd.url])
    store.acquire(ADDRESS)
    lease = next(store.watch()).leases[OWN]
    etcd.delete(OWN)
    with pytest.raises(flannel.FatalError, match="has been deleted"):
        next(store.watch())
    flannel.EtcdStore([etcd.url]).acquire([ip_address("192.0.2.12")])
    with pytest.raises(flannel.FlannelError, match="no longer this node's"):
        store.publish(OWN, lease)
    with pytest.raises(flannel.FatalError, match=r"passed to the node at 192\.0\.2\.12"):
        next(store.watch())
