"""A real kube-apiserver and etcd on loopback. There is no node and no controller, so nothing that it accepts runs."""

import contextlib
import json
import secrets

import yaml

from tests.k8s.programs import find, free_ports, run, running, wait_until


class ApiServer:
    def __init__(self, folder, port, token):
        self._home = {"HOME": str(folder)}  # so that the user's clusters and proxies stay out of it
        self._options = [
            f"--server=https://127.0.0.1:{port}",
            f"--certificate-authority={folder}/apiserver.crt",
            f"--token={token}",
        ]

    def kubectl(self, *arguments, text=None):
        return run("kubectl", *self._options, *arguments, input=text, env=self._home)

    def apply(self, objects, *options):
        """Returns them as the server has them. An unknown field or a warning is an error."""
        strict = ["--server-side", "--validate=strict", "--warnings-as-errors", "--output=json", "--filename=-"]
        stored = json.loads(self.kubectl("apply", *strict, *options, text=yaml.safe_dump_all(objects)))
        return stored.get("items", [stored])


@contextlib.contextmanager
def started_api_server(folder, definition):
    """It also serves the custom resource of this CustomResourceDefinition."""
    for name in ("etcd", "kube-apiserver", "kubectl", "openssl"):
        find(name)
    port, client_port, peer_port = free_ports(3)
    clients, peers = f"http://127.0.0.1:{client_port}", f"http://127.0.0.1:{peer_port}"
    token = secrets.token_hex(16)
    (folder / "tokens.csv").write_text(f"{token},admin,1,system:masters\n")
    run("openssl", "genrsa", "-out", folder / "accounts.key", "2048")
    etcd = {
        "data-dir": folder / "etcd",
        "listen-client-urls": clients,
        "advertise-client-urls": clients,
        "listen-peer-urls": peers,
        "initial-advertise-peer-urls": peers,
        "initial-cluster": f"default={peers}",
    }
    api = {
        "etcd-servers": clients,
        "bind-address": "127.0.0.1",
        "secure-port": port,
        # It would take the address of the default route, and accepts loopback only if it publishes no endpoint.
        "advertise-address": "127.0.0.1",
        "endpoint-reconciler-type": "none",
        "cert-dir": folder,
        "token-auth-file": folder / "tokens.csv",
        "authorization-mode": "RBAC",
        "service-account-issuer": f"https://127.0.0.1:{port}",
        "service-account-key-file": folder / "accounts.key",
        "service-account-signing-key-file": folder / "accounts.key",
        "service-cluster-ip-range": "10.96.0.0/24",
        "disable-admission-plugins": "ServiceAccount",  # no controller makes the default account
    }
    with running("etcd", etcd, folder), running("kube-apiserver", api, folder) as process:
        server = ApiServer(folder, port, token)
        wait_until(lambda: server.kubectl("get", "--raw=/readyz") == "ok", process)
        name = server.kubectl("create", "--filename=-", "--output=jsonpath={.metadata.name}", text=definition)
        wait_until(lambda: server.kubectl("get", name, "--output=json"), process)
        yield server
