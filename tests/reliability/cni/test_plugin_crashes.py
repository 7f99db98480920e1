"""ADD, DEL and GC, killed or failed at each step in turn, beside a pod that must not notice."""

import io
import os
import posix
import shutil
import sys
from contextlib import suppress
from functools import partial
from itertools import product

import pytest

from cni import dispatch
from cni.resident import launcher, server
from cni.resident.channel import address_beside
from tests.support import pods as systems
from tests.support.calls import Answer
from tests.support.steps import Fault, Process, at_every_step
from tests.support.tools import program

LEFT_TO_THE_LAUNCHER = 99

each_fault = pytest.mark.parametrize("fault", Fault, ids=lambda fault: fault.value)
each_system = pytest.mark.parametrize("pods", ["linux", "hns"], indirect=True)
on_linux = pytest.mark.parametrize("pods", ["linux"], indirect=True)


@pytest.fixture
def pods(request, tmp_path_factory, monkeypatch):
    pods = systems.on(request.param, request, tmp_path_factory.mktemp("pods"))
    monkeypatch.setenv("PATH", os.path.dirname(program("nft")))  # Each directory is a step.
    monkeypatch.chdir(pods.directory)
    server.import_plugins()
    pods.call("ADD", "live").ok()
    for command in ("ADD", "DEL", "DEL"):  # So that no child has anything to import.
        pods.call(command, "victim").ok()
    return pods


def direct(pods, command, name, fault, number):
    def work(process):
        env, stdin = pods.request(command, name)
        process.watch_this_thread()
        return dispatch.run("flannel", env, stdin, hns_client=pods.client)

    with pods.entered():
        return Process(work, pods.sim, fault, number).end()


def served(pods, command, name, fault, number):
    serving = start_server(pods, fault, number)
    _, reply = start_launcher(pods, command, name).end()
    step = stop_server(serving).step
    if reply[0] == LEFT_TO_THE_LAUNCHER:
        _, reply = direct(pods, command, name, None, 0)
    return step, reply


def start_server(pods, *disturbance):
    def work(process):
        dispatch.answer = partial(dispatch.answer, hns_client=pods.client)
        process.watch_threads("call")
        with server.serving(str(pods.subnet_file), "build"):
            process.pipe.send("listening")
            process.pipe.recv()

    with pods.entered():
        process = Process(work, pods.sim, *disturbance)
    assert process.hear() == "listening"
    return process


def stop_server(process):
    with suppress(ConnectionError):  # It was killed.
        process.pipe.send("stop")
    return process.end()


def start_launcher(pods, command, name, *disturbance):
    def work(process):
        env, stdin = pods.request(command, name)
        os.environ.update(env)
        sys.stdin, sys.stdout, sys.stderr = (
            io.TextIOWrapper(io.BytesIO(content)) for content in (stdin, b"", b"")
        )
        if pods.sim:  # This process's copy of the simulator lacks what the server has done.
            dispatch.run = lambda *_, **__: (LEFT_TO_THE_LAUNCHER, b"", b"")
        codes, real_exit, posix._exit = [], posix._exit, lambda code: codes.append(code)
        process.watch_this_thread()
        launcher.main("flannel", "build", address_beside(str(pods.subnet_file)))
        posix._exit = real_exit
        return *codes, sys.stdout.buffer.getvalue(), sys.stderr.buffer.getvalue()

    with pods.entered():
        return Process(work, pods.sim, *disturbance)


def has_succeeded(reply):
    if reply is None:
        return False
    assert b"internal error" not in reply[1], reply
    return Answer(*reply).exit_code == 0


@each_fault
@pytest.mark.parametrize(
    ("pods", "command", "path"),
    [
        *product(["linux", "hns", "docker"], ["ADD", "DEL", "GC"], [direct]),
        *product(["linux", "hns"], ["ADD", "DEL"], [served]),  # It leaves GC to the launcher.
    ],
    indirect=["pods"],
)
def test_the_del_that_follows_leaves_nothing(pods, command, path, fault, record_property):
    before = pods.everything()

    def attempt(number):
        if command != "ADD":
            pods.call("ADD", "victim").ok()
        step, reply = path(pods, command, "victim", fault, number)
        pods.assert_each_address_is_reserved_for_its_pod()
        if has_succeeded(reply):  # Then the runtime will not call again.
            assert pods.is_connected("victim") if command == "ADD" else pods.everything() == before
        else:
            assert step, reply
        if command == "ADD" or not has_succeeded(reply):
            pods.call("DEL", "victim").ok()
        assert pods.everything() == before, step
        assert pods.is_connected("live")
        return step

    assert len(at_every_step(attempt, record_property)) > 5


@each_system
def test_gc_collects_a_killed_add_that_got_no_del(pods, record_property):
    before = pods.everything()

    def attempt(number):
        step, _ = direct(pods, "ADD", "victim", Fault.KILLED, number)
        pods.call("GC", "victim").ok()
        assert pods.everything() == before, step
        return step

    assert len(at_every_step(attempt, record_property)) > 5


@each_system
@each_fault
def test_a_repeated_add_never_costs_a_live_pod_anything(pods, fault, record_property):
    files, *rest = pods.everything()

    def attempt(number):
        step, _ = direct(pods, "ADD", "live", fault, number)
        assert pods.files().items() >= files.items(), step  # There may be a draft too.
        assert [pods.in_use(), pods.objects()] == rest, step
        assert pods.is_connected("live")
        return step

    assert len(at_every_step(attempt, record_property)) > 5


@on_linux
def test_a_nodes_first_add_is_finished_by_the_next(pods, record_property):
    pods.config["delegate"]["ipMasq"] = False
    pods.call("DEL", "live").ok()

    def attempt(number):
        pods.node.run("ip link del cni0")
        for directory in (pods.saved, pods.store.parent):
            shutil.rmtree(directory)
        step, _ = direct(pods, "ADD", "victim", Fault.KILLED, number)
        pods.call("ADD", "victim").ok()
        assert pods.is_connected("victim")
        pods.assert_each_address_is_reserved_for_its_pod()
        with pods.entered(), open("/proc/sys/net/ipv6/conf/cni0/accept_ra") as setting:
            assert setting.read() == "0\n", step
        pods.call("DEL", "victim").ok()
        assert pods.files() == {}, step
        return step

    assert len(at_every_step(attempt, record_property)) > 5


@on_linux
def test_the_del_after_a_killed_launcher_leaves_nothing(pods, record_property):
    before = pods.everything()

    def attempt(number):
        serving = start_server(pods)
        step, _ = start_launcher(pods, "ADD", "victim", Fault.KILLED, number).end()
        pods.call("DEL", "victim").ok()
        stop_server(serving)
        assert pods.everything() == before, step
        return step

    assert len(at_every_step(attempt, record_property)) > 5
