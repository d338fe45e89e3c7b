"""Keeps an embedded Ray on loopback. All of it must be in place before `import ray`.

Left alone, a Ray head calls cloud-metadata addresses and a usage server even with usage stats off, and finds
its own address by way of a public DNS server.
"""

import ipaddress
import os
import re
import secrets
import site
from pathlib import Path

NO_REPORTS = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "disabled",
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",  # or under `uv run`, Ray uploads the working folder
}
LOOPBACK = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}  # despite its name, this is what keeps 127.0.0.1
_HOOKS = {
    "RAY_SERVE_HTTP_PROXY_CALLBACK_IMPORT_PATH": "ktray.api.stalls.proxy_middleware",
    "RAY_preload_python_modules": "ktray.cluster.worker_setup",
}
# Ray's processes share the experts' cores, or one spare core, and a first token passes through four of them.
_FRUGAL = {
    "RAY_SERVE_RUN_USER_CODE_IN_SEPARATE_THREAD": "0",  # the deployments never block their loops once they serve
    "RAY_SERVE_RUN_ROUTER_IN_SEPARATE_LOOP": "0",
    "RAY_task_events_report_interval_ms": "0",  # there is no dashboard to show these two
    "RAY_enable_metrics_collection": "0",
}
# The only variables of Ray's that the embedded one takes from the user. Others could turn authentication off, open
# further ports, or point it at another cluster's Redis.
_INHERITED = re.compile(r"RAY_(worker_niceness|memory_monitor_refresh_ms|\w*(timeout|wait_time|log_level)\w*)", re.I)


def is_loopback(host: str) -> bool:
    try:
        return host == "localhost" or ipaddress.ip_address(host.strip("[]")).is_loopback
    except ValueError:
        return False


def joining_environment(address: str) -> dict[str, str]:
    return NO_REPORTS | (LOOPBACK if is_loopback(address.rpartition(":")[0]) else {})


def embedded_environment(home: Path) -> dict[str, str]:
    """Only a file in the home folder stops the metadata calls, so Ray gets a private one. Caches stay put."""
    (home / "ray_bootstrap_config.yaml").write_text("{}\n")
    token = home / ".ray/auth_token"  # Ray would make one, and announce it
    token.parent.mkdir(mode=0o700)
    token.touch(mode=0o600)
    token.write_text(secrets.token_hex(32))
    defaults = {
        "XDG_CACHE_HOME": str(Path.home() / ".cache"),  # Hugging Face's and ktray's
        "FLASHINFER_WORKSPACE_BASE": str(Path.home()),
        "CUDA_CACHE_PATH": str(Path.home() / ".nv/ComputeCache"),
        "PYTHONUSERBASE": site.getuserbase(),
        "RAY_worker_niceness": "0",
        # Its count includes shared memory, and at 95% it would kill the shard that holds the model.
        "RAY_memory_monitor_refresh_ms": "0",
    }
    kept = {name: os.environ.get(name) or value for name, value in defaults.items()}
    return kept | _FRUGAL | _HOOKS | NO_REPORTS | LOOPBACK | {"HOME": str(home), "RAY_TMPDIR": str(home)}


def enter_embedded_environment(home: Path) -> list[str]:
    """Changes this process's environment. Returns the names of the user's variables that it has overruled."""
    # Each of Serve's replicas listens on all interfaces, and unpickles what any caller with access sends there.
    own = embedded_environment(home) | {"RAY_AUTH_MODE": "token"}
    inherited = [name for name in os.environ if name.startswith("RAY_") and not _INHERITED.fullmatch(name)]
    overruled = [name for name in inherited if os.environ.pop(name) != own.get(name)]
    os.environ.update(own)
    return sorted(overruled)
