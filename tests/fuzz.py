"""Fuzzes our parsers with atheris, one at a time: python -m tests.fuzz [--seconds N] [PARSER ...]

An input that breaks one is saved in the temporary directory. Add it to tests/unit/test_parsers.py.
"""

import argparse
import io
import json
import random
import subprocess
import sys
import tempfile
from contextlib import redirect_stderr
from pathlib import Path

import atheris

with (
    redirect_stderr(io.StringIO()),
    atheris.instrument_imports(include=["cni", "flannel", "hns", "vxlan"]),
):
    from cni.resident import server
    from tests.support.calls import encode
    from tests.support.parsers import SAMPLES

    server.import_plugins()
    import cni.attach.windows  # noqa: F401

PARSERS = {parser.__name__: parser for parser in SAMPLES}
ODD_VALUES = [
    *(None, True, False, 0, -1, 1.5, 65536, 2**64, float("inf"), [], {}, [[]], [None], [{}]),
    *("", " ", "x", "0", "\0", "\ud800", "\u00b2", "::", "::/0", "fd00::1%a", "fd00::/126"),
    *("0.0.0.0", "0.0.0.0/0", "10.244.1.0/31", "10.244.1.255", "255.255.255.252/30"),
]


def places(value):
    """Each container inside a document, with each of its keys."""
    if isinstance(value, dict | list):
        for key in list(value) if isinstance(value, dict) else range(len(value)):
            yield value, key
            yield from places(value[key])


def mutate(data, most, seed):
    """Changed bytes are seldom JSON, so most of the time this changes a value or a key."""
    choose = random.Random(seed).choice
    try:
        found = list(places(document := json.loads(data)))
        (holder, key), (other, other_key) = choose(found), choose(found)
    except (ValueError, IndexError, RecursionError):
        return atheris.Mutate(data, most)
    match choose(["bytes", "text", "odd", "odd", "copy", "drop", "respell"]):
        case "bytes":
            return atheris.Mutate(data, most)
        case "text":
            holder[key] = atheris.Mutate(ascii(holder[key]).strip("'").encode(), 64).decode(
                "latin1"
            )
        case "odd":
            holder[key] = choose(ODD_VALUES)
        case "copy":
            holder[key] = json.loads(json.dumps(other[other_key]))
        case "drop":
            del holder[key]
        case "respell" if isinstance(key, str):
            holder[key.swapcase()] = choose([holder[key], *ODD_VALUES])
    return json.dumps(document).encode()[:most]


def fuzz(name, seconds, corpus):
    """libFuzzer ends the process."""
    for number, sample in enumerate(SAMPLES[PARSERS[name]]):
        Path(corpus, str(number)).write_bytes(encode(sample))
    flags = [f"-max_total_time={seconds}", "-timeout=10", "-max_len=4096", "-verbosity=0"]
    flags += ["-print_final_stats=1", f"-artifact_prefix={tempfile.gettempdir()}/{name}-"]
    atheris.Setup([name, corpus, *flags], PARSERS[name], custom_mutator=mutate)
    atheris.Fuzz()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="PARSER", help=", ".join(PARSERS))
    parser.add_argument("--seconds", type=int, default=60)
    parser.add_argument("--corpus", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if unknown := set(options.names) - set(PARSERS):
        parser.error(f"there is no parser {unknown.pop()}")
    if options.corpus:
        fuzz(options.names[0], options.seconds, options.corpus)
    failures = 0
    for name in options.names or PARSERS:
        with tempfile.TemporaryDirectory() as corpus:
            flags = [f"--seconds={options.seconds}", f"--corpus={corpus}"]
            command = [sys.executable, "-m", "tests.fuzz", name, *flags]
            done = subprocess.run(command, capture_output=True, text=True, errors="replace")
        lines = done.stderr.splitlines()
        runs = next((line.split()[-1] for line in lines if "number_of_executed" in line), 0)
        print(f"{name}: {runs} runs, {'FAILED' if done.returncode else 'no finding'}", flush=True)
        if done.returncode:
            failures += 1
            print(done.stdout.rpartition("===")[2], *lines[-10:], sep="\n", flush=True)
    return int(failures > 0)


if __name__ == "__main__":
    sys.exit(main())
