"""A network namespace that has only loopback, for Ray, W&B and MLflow, whose defaults contact outside addresses.

As a command: ``python -m benchmarks.loopback COMMAND [ARG...]``.
"""

import contextlib
import functools
import os
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

_UP = ["sh", "-c", 'ip link set lo up && exec "$@"', "sh"]
_PATH = f"{os.environ.get('PATH', '')}:/usr/sbin:/sbin"


@functools.cache
def namespace_command():
    """Return what to put before a command to run it in such a namespace, or None if none can be made."""
    for options in (["--net"], ["--net", "--map-root-user"]):
        prefix = ["unshare", *options, "--", *_UP]
        with contextlib.suppress(OSError):
            if subprocess.run([*prefix, "true"], capture_output=True, env={"PATH": _PATH}).returncode == 0:
                return prefix
    return None


WHY_NOT = (
    "This runs only in a loopback-only network namespace, which needs unshare, ip and the right to make one."
)


def run(command, **options):
    """Run ``command`` in such a namespace, with Ray's probes off, and return its ``CompletedProcess``."""
    if namespace_command() is None:
        raise RuntimeError(WHY_NOT)
    with tempfile.TemporaryDirectory(dir="/tmp") as home:  # short, since Ray puts sockets there
        # Only this file keeps Ray from asking cloud metadata servers where it runs.
        (Path(home) / "ray_bootstrap_config.yaml").write_text("{}\n")
        environment = {name: value for name, value in os.environ.items() if name != "RAY_ADDRESS"}
        environment |= {
            "HOME": home,
            "RAY_TMPDIR": home,
            "PATH": _PATH,
            "PYTHONPATH": os.pathsep.join([str(Path(__file__).parents[1]), *sys.path]),
        }
        environment |= {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
        return subprocess.run([*namespace_command(), *command], env=environment, **options)


def require_inside():
    """Raise unless this process is in such a namespace."""
    if [name for _, name in socket.if_nameindex()] != ["lo"] or os.environ.get(
        "RAY_USAGE_STATS_ENABLED"
    ) != "0":
        raise RuntimeError("This could reach outside addresses. Run it under: python -m benchmarks.loopback")


if __name__ == "__main__":
    sys.exit(run(sys.argv[1:]).returncode)
