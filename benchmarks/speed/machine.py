"""What the figures were measured on."""

import platform
from importlib import metadata
from pathlib import Path

import bayesdsl as bd
from benchmarks.speed.engines import jags

_PACKAGES = {"numpyro": [], "nutpie": ["nutpie", "pymc", "numba"], "pymc": ["pymc", "pytensor"], "jags": [], "r": []}


def versions(peers: set[str]) -> dict[str, str]:
    packages = ["jax", "numpy", "numpyro", *(package for peer in sorted(peers) for package in _PACKAGES[peer])]
    found = {"Python": platform.python_version(), "bayesdsl": bd.__version__}
    found |= {package: metadata.version(package) for package in packages}
    if "jags" in peers:
        found["JAGS"] = jags.version()
    return found


def processor() -> str:
    description = Path("/proc/cpuinfo")
    for line in description.read_text().splitlines() if description.exists() else []:
        if line.startswith("model name"):
            return line.partition(":")[2].strip()
    return platform.processor() or platform.machine()
