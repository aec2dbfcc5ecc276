"""Start a two-node Ray cluster, run a sweep on it, and kill the second node once it has trained a segment.

usage: two_nodes.py RUN_DIRECTORY COMMAND...    (only in a network namespace that has loopback alone)
"""

import json
import os
import secrets
import socket
import subprocess
import sys
import tempfile
from contextlib import ExitStack, suppress
from pathlib import Path

import psutil
from support.sweep_cases import get_worker_ids, wait_until

ADDRESS = "127.0.0.2:6379"  # Ray would replace 127.0.0.1 by the address of an outward interface


def kill_process_tree(process):
    if process.poll() is None:
        for member in [*psutil.Process(process.pid).children(recursive=True), process]:
            with suppress(psutil.NoSuchProcess):
                member.kill()
        process.wait()


def main(run_directory, command):
    assert [name for _, name in socket.if_nameindex()] == ["lo"], "not in a namespace with loopback alone"
    os.environ.update(RAY_USAGE_STATS_ENABLED="0", RAY_raylet_start_wait_time_s="120")
    os.environ.update(RAY_AUTH_MODE="token", RAY_AUTH_TOKEN=secrets.token_hex(32))
    with ExitStack() as stack:
        # A socket's path is limited to about 100 bytes.
        ray_directory = stack.enter_context(
            tempfile.TemporaryDirectory(dir="/tmp", ignore_cleanup_errors=True)
        )

        def start_node(ip_address, *options):
            log_path = Path(ray_directory, f"{ip_address}.log")
            arguments = (
                f"--node-ip-address={ip_address}",
                "--num-cpus=1",
                "--num-gpus=0",
                "--object-store-memory=100000000",
            )
            node = subprocess.Popen(
                [sys.executable, "-um", "ray.scripts.scripts", "start", "--block", *arguments, *options],
                stdout=stack.enter_context(log_path.open("w")),
            )
            stack.callback(kill_process_tree, node)
            wait_until(lambda: "Ray runtime started" in log_path.read_text(), node)
            return node

        start_node(
            "127.0.0.2", "--head", "--port=6379", "--include-dashboard=false", f"--temp-dir={ray_directory}"
        )
        second_node = start_node("127.0.0.3", f"--address={ADDRESS}")
        sweep = subprocess.Popen([*command, f"sweep.address={ADDRESS}"], stdout=sys.stderr)
        stack.callback(kill_process_tree, sweep)
        # Suspend the first worker that starts, so that it cannot finish the sweep before the other has started.
        first_worker = psutil.Process(min(wait_until(lambda: get_worker_ids(run_directory), sweep)))
        first_worker.suspend()
        wait_until(lambda: len(get_worker_ids(run_directory)) == 2, sweep)
        first_worker.resume()
        kill_process_tree(second_node)
        observations = {
            "exit_code": sweep.wait(600),
            "uploads": [path.name for path in Path(ray_directory).rglob("_ray_pkg_*")],
        }
    print(json.dumps(observations))


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2:])
