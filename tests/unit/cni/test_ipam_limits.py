import pytest

from tests.support.calls import environment, in_process, reservations


def ranges(count):
    return [{"subnet": f"10.{n >> 8}.{n & 255}.0/24"} for n in range(count)]


def add(directory, ipam, **more):
    config = {"cniVersion": "1.0.0", "name": "net", "ipam": ipam | {"dataDir": str(directory)}}
    return in_process("host-local", environment("ADD"), config | more)


@pytest.mark.parametrize(
    ("ipam", "more", "code", "problem"),
    [
        ({"ranges": [ranges(1025)]}, {}, 7, "1,025 entries are more than the limit of 1,024"),
        ({"ranges": [ranges(600)] * 2}, {}, 7, "1,200 ranges are more than the limit of 1,024"),
        ({"ranges": [ranges(1)]}, {"args": {"cni": {"ips": [1] * 1025}}}, 7, "1,025 entries"),
        ({"ranges": [ranges(1023), [{"subnet": "10.1.7.8/29"}]]}, {}, 7, "overlap"),
        ({"ranges": [ranges(1)], "resolvConf": "/dev/zero"}, {}, 6, "the limit of 64 KiB"),
    ],
)
def test_past_a_limit_nothing_is_reserved(tmp_path, ipam, more, code, problem):
    assert problem in add(tmp_path, ipam, **more).error(code)
    assert reservations(tmp_path / "net") == {}


def test_the_most_ranges_work(tmp_path):
    assert add(tmp_path, {"ranges": [ranges(1024)[::-1]]}).address() == "10.3.255.2"
