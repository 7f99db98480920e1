"""Past a limit there is a clear refusal, and below it no path is quadratic."""

import json
import socketserver
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler

import pytest

import cni
from cni import limits
from flannel.clients import kubeconfig
from flannel.errors import SetupError
from flannel.inputs.reading import parse_yaml
from tests.support import capped
from tests.support.calls import SUBNET_ENV, Answer, encode, environment, keeping, reservations
from tests.support.hosts import run
from tests.support.tools import OUR_BIN

READ = """
import sys
from cni import subnet_env
from flannel.errors import SetupError
from flannel.inputs.reading import load_json, reading
from flannel.stores import file
from tests.support.windows_node import OVERLAY

def kubeconfig(path):
    from flannel.clients.kubeconfig import connect
    return connect(path)

readers = {
    "subnet.env": subnet_env.load,
    "net-conf": load_json,
    "nodes": lambda path: len(file.load(path, OVERLAY)),
    "kubeconfig": kubeconfig,
}
for path in sys.argv[2:]:
    try:
        with reading(path):
            print(readers[sys.argv[1]](path))
    except SetupError as error:
        print(error)
"""
WATCH = """
import sys, flannel
for store in (flannel.KubernetesStore(api_url=sys.argv[1]), flannel.EtcdStore([sys.argv[1]])):
    try:
        list(store.watch())
    except flannel.FlannelError as error:
        print(error)
"""
POLICIES = """
from cni import plugins, request
from cni.config import Field
from tests.support.calls import environment, policies, v2
nat = [v2("OutBoundNAT", Exceptions=[f"10.0.{n >> 8}.{n & 255}"]) for n in range(20_000)]
call = request.parse(environment("ADD"), Field({"name": "n", "policies": policies(*nat)}), [], None)
print(len(plugins.built_in("win-overlay").read_config(call).nat.exceptions))
"""


@pytest.fixture
def config(sim, tmp_path):
    sim.add_network("net", "Overlay")
    (tmp_path / "env").write_text(SUBNET_ENV)
    paths = {"subnetFile": str(tmp_path / "env"), "dataDir": str(tmp_path / "saved")}
    ipam = {"subnet": "10.244.1.0/24", "dataDir": str(tmp_path / "ipam")}
    delegate = {"delegate": {"type": "win-overlay"}, "ipam": ipam}
    return {"cniVersion": "1.1.0", "name": "net", "type": "flannel", **paths, **delegate}


def host_local(command, **stdin):
    executable = capped.capped([OUR_BIN / "host-local"])
    done = run(executable, env=environment(command), check=False, **stdin)
    return Answer(done.returncode, done.stdout, done.stderr)


def nested(depth):
    return json.loads("[" * depth + "]" * depth)


def padded(config, size, filler="x"):
    """As UTF-8, of just this size or a byte less."""
    stdin = encode(config | {"runtimeConfig": {"note": "@"}})
    count = (size - len(stdin) + 1) // len(filler.encode())
    return stdin.replace(b"@", filler.encode() * count)


@pytest.mark.parametrize(("command", "limit"), [("ADD", "2 MiB"), ("DEL", "8 MiB")])
def test_endless_input_is_refused(command, limit):
    endless = ["sh", "-c", '"$@" < /dev/zero', "sh", *capped.capped([OUR_BIN / "host-local"])]
    done = run(endless, env=environment(command), check=False)
    assert f"limit of {limit}" in Answer(done.returncode, done.stdout, done.stderr).error(6)


def test_a_string_that_is_never_closed_is_searched_once():
    stdin = '\u00a0"'.encode() + b'\\"' * 1_000_000
    assert "not valid JSON" in host_local("ADD", input=stdin).error(6)


def test_policies_are_read_in_linear_time():
    assert capped.python(POLICIES) == "20000\n"


@pytest.mark.parametrize(
    ("change", "env", "code", "named"),
    [
        ({"x": "x" * limits.LARGEST_ADD}, {}, 6, "larger than the limit of 2 MiB"),
        ({"x": nested(limits.DEEPEST)}, {}, 6, "nested more than 64 deep"),
        ({"x": float("inf")}, {}, 6, "Infinity is not a finite number"),
        ({"prevResult": {"ips": [0] * 100_001}}, {}, 7, "ips: 100,001 entries are more than"),
        ({"dataDir": "/dev/null" + "/a" * 512}, {}, 7, "dataDir: the path is longer than"),
        ({"name": "n" * 251}, {}, 7, "at most 250 characters"),
        ({}, {"CNI_CONTAINERID": "c" * 251}, 4, "at most 250 characters"),
        *(({"name": name}, {}, 7, "name: ") for name in ("..", "../n", "a\\..", "C:n", "nul")),
        *(
            ({}, {"CNI_CONTAINERID": c}, 4, "CNI_CONTAINERID")
            for c in ("..", "/c", "a:b", "COM1.x")
        ),
        *(({}, {"CNI_NETNS": f"container:{c}"}, 4, "CNI_NETNS") for c in ("../c", "", "aux")),
        *(({}, {"CNI_IFNAME": name}, 4, "CNI_IFNAME") for name in ("..", "../e", "a\r\nb")),
    ],
)
def test_an_add_past_a_limit_or_out_of_its_directory_changes_nothing(
    on_hns, sim, config, tmp_path, change, env, code, named
):
    error = on_hns("ADD", config | change, **env).error(code)
    assert (named in error, len(error) < 300) == (True, True), error[:300]
    assert (sim.writes(), [path.name for path in tmp_path.iterdir()]) == ([], ["env"])


def test_del_releases_what_an_add_at_every_limit_took(sim, client, config, tmp_path):
    name, container = "n" * limits.LONGEST_NAME, "c" * limits.LONGEST_NAME
    sim.add_network(name, "Overlay")
    config["delegate"] |= {"x": nested(limits.DEEPEST - 2), "dns": {"search": ["s" * 9] * 100_000}}
    config["name"], namespace = name, sim.add_namespace()
    stdin = padded(config, limits.LARGEST_ADD, "\u00e9")  # Which the record spells in six bytes.

    def call(command, stdin):
        env = environment(command, container, namespace)
        return Answer(*cni.run("flannel", env, stdin, hns_client=client)).ok()

    result = call("ADD", stdin)
    assert list(reservations(tmp_path / "ipam" / name).values()) == [container]
    call("DEL", encode(json.loads(stdin) | {"prevResult": result}))
    assert (sim.all("Endpoint"), reservations(tmp_path / "ipam" / name)) == ([], {})
    assert list((tmp_path / "saved").iterdir()) == []


def test_a_gc_list_of_25000_pods_fits(config, tmp_path):
    valid = keeping("pod1", *(f"{number:064x}" for number in range(25_000)))
    both_keys = valid | {"cni.dev/attachments": valid["cni.dev/valid-attachments"]}
    host_local("ADD", input=encode(config)).ok()
    (tmp_path / "ipam/net/10.244.1.9").write_bytes(b"stale\r\neth0")
    host_local("GC", input=encode(config | both_keys)).ok()
    assert reservations(tmp_path / "ipam/net") == {"10.244.1.2": "pod1"}


def laughs(item):
    """Nine lines that stand for a billion values."""
    lines = (f"a{n}: &a{n} {item.format(', '.join([f'*a{n - 1}'] * 10))}" for n in range(1, 10))
    return "\n".join(["a0: &a0 {k: v}", *lines, "nodes: *a9"])


def node_list(count):
    entry = "- {{name: n{0}, podCIDR: 10.{1}.{2}.0/24, publicIP: 172.16.{1}.{2}}}\n"
    return "nodes:\n" + "".join(entry.format(n, n >> 8, n & 255) for n in range(count))


FILES = {
    "subnet.env": lambda: [
        (None, "larger than the limit of 64 KiB"),
        (f"A=a{' ' * 60_000}b\n{SUBNET_ENV}", "mtu=1450"),
    ],
    "net-conf": lambda: [(None, "limit of 64 KiB"), ("[" * 60_000, "nested more than 64 deep")],
    "nodes": lambda: [
        (None, "larger than the limit of 32 MiB"),
        ("- " * 1_000_000, "line 1: it is nested more than 64 deep"),
        (laughs("[{}]"), "what its aliases stand for is larger than the limit of 1 MiB"),
        ("nodes: &a [*a]", "the alias names no earlier value"),
        ("nodes: [" + "a," * 1_000_000 + "]", "more values than the limit of 1,000,000"),
        ("nodes: [" + "a," * 100_001 + "]", "nodes: 100,001 entries are more than"),
        (node_list(50_000), "50000"),
    ],
    "kubeconfig": lambda: [
        (laughs("{{<<: [{}]}}"), "what its aliases stand for"),
        ("- &a0 []\n" + "".join(f"- &a{n + 1} [*a{n}]\n" for n in range(99)), "more than 64 deep"),
        ("a: 1" + ":1" * 2_000_000, "line 1: the number is too long"),
        ("a: !!bool maybe", "not valid YAML"),
        ("".join(f"k{n}: a\nK{n}: a\n" for n in range(20_000)), "not a complete kubeconfig"),
    ],
}


@pytest.mark.parametrize("reader", FILES)
def test_a_file_is_read_or_refused_within_the_cap(reader, tmp_path):
    cases, paths = FILES[reader](), []
    for number, (content, _) in enumerate(cases):
        paths.append("/dev/zero" if content is None else tmp_path / str(number))
        if content is not None:
            paths[-1].write_text(content)
    said = capped.python(READ, reader, *paths).splitlines()
    for line, (_, expected) in zip(said, cases, strict=True):
        assert expected in line


def test_modest_aliases_work():
    content = "a: &a {b: [1]}\nc: *a\nd: {<<: *a}"
    assert parse_yaml(content) == {key: {"b": [1]} for key in "acd"}
    assert parse_yaml(content, as_text=True)["c"] == {"b": ["1"]}


@contextmanager
def overflowing(part):
    """Answers as both servers, and sends a gigabyte of one line as the listing or the watch."""
    listing = {"metadata": {"resourceVersion": "5"}, "items": [], "header": {"revision": "5"}}

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.rfile.read(int(self.headers.get("Content-Length", 0)))
            self.send_response(200)
            self.end_headers()
            if part == "watch" and "watch" not in self.path:
                self.wfile.write(encode(listing))
                return
            with suppress(OSError):
                for _ in range(1024):
                    self.wfile.write(b" " * 2**20)

        do_POST = do_GET

        def log_message(self, *_):
            pass

    with socketserver.TCPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield f"http://127.0.0.1:{server.server_address[1]}"
        server.shutdown()


@pytest.mark.parametrize(
    ("part", "problem"),
    [
        ("listing", "its reply is larger than the limit of 128 MiB"),
        ("watch", "a line of its watch is larger than the limit of 16 MiB"),
    ],
)
def test_a_reply_without_end_is_refused(part, problem):
    with overflowing(part) as url:
        assert capped.python(WATCH, url).count(problem) == 2


def with_user(line):
    return (
        "current-context: c\ncontexts: [{name: c, context: {cluster: c, user: u}}]\n"
        "clusters: [{name: c, cluster: {server: 'https://127.0.0.1'}}]\n"
        f"users:\n- name: u\n  user:\n    {line}\n"
    )


@pytest.mark.parametrize(
    ("content", "problem"),
    [
        ("eyJs3cret", "is not a kubeconfig"),
        (with_user("password: !s3cret"), "quote values that start with a symbol"),
        (with_user("password: *s3cret"), "quote values that start with"),
        (with_user("token: !!int s3cret"), "not valid YAML"),
        (with_user("token: [s3cret]"), "not a valid kubeconfig"),
        (with_user("client-key: '-----BEGIN s3cret'"), "must name a file"),
        (with_user("tokenFile: eyJs3cret"), "must name a file"),
        (with_user("client-key-data: s3cret=="), "cannot use its server, proxy or credentials"),
    ],
    ids=range(8),
)
def test_a_misplaced_credential_is_never_quoted(tmp_path, content, problem):
    (path := tmp_path / "kubeconfig").write_text(content)
    with pytest.raises(SetupError, match=problem) as caught:
        kubeconfig.connect(str(path))
    assert "s3cret" not in str(caught.value)
