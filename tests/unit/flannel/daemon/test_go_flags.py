"""Command lines on which Go's flanneld starts."""

import pytest

from flannel.daemon import flags


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        (["--ip-masq", ""], {"ip_masq": True}),
        (["", "--ip-masq", "", "", "-iface", "eth1"], {"ip_masq": True, "iface": ("eth1",)}),
        (["--ip-masq", "false", "-iface=eth1"], {"ip_masq": False, "iface": ("eth1",)}),
        (["--ip-masq=false", "-ip-masq"], {"ip_masq": True}),
        (["--iface", "", "--ip-masq"], {"iface": (), "ip_masq": True}),
        (["--etcd-password", "-h"], {"etcd_password": "-h"}),
        (["--etcd-password", "-iface"], {"etcd_password": "-iface"}),
        (["--etcd-password=--"], {"etcd_password": "--"}),
        (["-etcd-password=a=b c"], {"etcd_password": "a=b c"}),
        (["-v", "-1", "--version=false", "--"], {"v": "-1"}),
        *(([f"-healthz-port={n}"], {"healthz_port": 80}) for n in ("+80", "0x50", "0120", "8_0")),
    ],
)
def test_it_starts(arguments, expected, capsys):
    assert vars(flags.parse(arguments)).items() >= expected.items()
    assert capsys.readouterr().err == ""


@pytest.mark.parametrize("stop", [["word"], ["-"], ["--"]])
def test_flags_end_at_the_first_other_argument_with_a_warning(stop, capsys):
    given = flags.parse(["--ip-masq", *stop, "--etcd-password=s3cret"])
    assert (given.ip_masq, given.etcd_password) == (True, "")
    said = capsys.readouterr().err
    assert "are ignored" in said
    assert "s3cret" not in said


@pytest.mark.parametrize(
    ("arguments", "named"),
    [
        (["--etcd-pasword=s3cret"], "--etcd-pasword is not a flag"),
        (["---ip-masq"], "---ip-masq is not a flag"),
        (["--iface"], "--iface needs a value"),
        (["--ip-masq=yes"], "'yes' is not true or false"),
        (["--healthz-port=8o"], "'8o' is not a whole number"),
    ],
)
def test_what_go_refuses_is_named(arguments, named, capsys):
    with pytest.raises(SystemExit, match="2"):
        flags.parse(arguments)
    assert named in capsys.readouterr().err


@pytest.mark.parametrize("flag", ["-h", "-help", "--help"])
def test_help(flag, capsys):
    with pytest.raises(SystemExit, match="0"):
        flags.parse([flag])
    assert "--ip-masq [BOOL]" in capsys.readouterr().out
