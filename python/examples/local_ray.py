"""Starts Ray on this machine, and only where it can reach no other.

By default Ray probes cloud metadata addresses and a public DNS address. scripts/on_loopback.sh makes a place that fits.
"""

import os
import socket
from pathlib import Path


def isolation_gaps() -> list[str]:
    """What keeps Ray from being started here."""
    gaps = [f"the network has the interface {name}" for _, name in socket.if_nameindex() if name != "lo"]
    switches = ("RAY_USAGE_STATS_ENABLED", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER")
    gaps += [f"{name} is not 0" for name in switches if os.environ.get(name) != "0"]
    config = Path.home() / "ray_bootstrap_config.yaml"
    if not config.is_file() or config.read_text().strip() != "{}":
        gaps.append(f"{config} does not hold {{}}")
    return gaps


def start(cpus: int | None = None) -> None:
    """Starts Ray with this many CPUs, or all, or else ends the process with the reasons."""
    if gaps := isolation_gaps():
        raise SystemExit(f"not starting Ray, as {', and '.join(gaps)}: run this under scripts/on_loopback.sh")
    import ray

    ray.init(address="local", num_cpus=cpus, include_dashboard=False, num_gpus=0, resources={"TPU": 0})
