"""A client of the SuperLink's control API: runs and keys. It leans on Flower's internals."""

import hashlib
import ssl
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple, Self

import httpx
import tomli_w
from flwr.app import UserConfig
from flwr.cli import constant as cli
from flwr.cli.build import build_fab_from_files
from flwr.common.constant import AuthnType, Status
from flwr.common.serde import user_config_from_proto, user_config_to_proto
from flwr.proto import control_pb2 as api
from flwr.proto.fab_pb2 import Fab
from flwr.supercore.constant import NodeStatus
from flwr.supercore.control import ControlHttpClient
from flwr.supercore.credential_store.file_credential_store import FileCredentialStore
from flwr.supercore.protobuf.client import ProtobufCall, ProtobufRequestContext

import fedsim
from fedsim.errors import RunError
from fedsim.hosting.addresses import LOOPBACK, bypass_proxy_on_loopback
from fedsim.io.files import write_atomically
from server.deploy.setup.deployment import Deployment

FLOWER_APP: dict[str, Any] = {
    "publisher": "fedsim",
    "components": {"serverapp": "server.app:app", "clientapp": "sites.client.app:app"},
    "config": {"data": "", "config": "", "workspace": "", "resume": "", "attempt": ""},
}
"""As in pyproject.toml. The bundle holds only this: server and sites run what they installed."""


class ControlError(RunError):
    """The SuperLink cannot be reached, or refuses."""


class Node(NamedTuple):
    id: int
    site: str
    key: bytes
    online: bool


class _Bearer(NamedTuple):
    """Reads the credential for each call, as the server may have been started again."""

    file: Path

    def intercept(self, context: ProtobufRequestContext, call_next: ProtobufCall) -> httpx.Response:
        with suppress(FileNotFoundError):  # It has never been started.
            context.request.headers["authorization"] = f"Bearer {self.file.read_text('ascii')}"
        return call_next(context)


class Control:
    def __init__(
        self, address: str, authority: Path | None = None, credential: Path | None = None
    ) -> None:
        self.address = address
        bypass_proxy_on_loopback()
        self._api = ControlHttpClient(
            f"{'https' if authority else 'http'}://{address}",
            interceptors=[_Bearer(credential)] if credential else [],
            verify=ssl.create_default_context(cafile=authority),
            timeout=15,
        )

    @classmethod
    def of(cls, deployment: Deployment) -> Self:
        address = f"{LOOPBACK}:{deployment.read().control_port}"
        return cls(address, deployment.authority, deployment.credential)

    def close(self) -> None:
        self._api.close()

    def nodes(self) -> list[Node]:
        with self._calling():
            nodes = self._api.ListNodes(api.ListNodesRequest()).nodes_info
        return [
            Node(node.node_id, node.name, node.public_key, node.status == NodeStatus.ONLINE)
            for node in nodes
            if node.status != NodeStatus.UNREGISTERED
        ]

    def register_only(self, sites: Mapping[bytes, str]) -> None:
        """Make these the registered keys, each under its site's name."""
        nodes = self.nodes()
        with self._calling():
            for node in nodes:
                if sites.get(node.key) != node.site:
                    self._api.UnregisterNode(api.UnregisterNodeRequest(node_id=node.id))
            for key, site in sites.items() - {(node.key, node.site) for node in nodes}:
                self._api.RegisterNode(api.RegisterNodeRequest(public_key=key, name=site))

    def start(self, config: UserConfig) -> int:
        """Submit the ServerApp. Returns Flower's id for this run of it."""
        project = {"name": "fedsim-clinical", "version": fedsim.__version__}
        table = {"project": project, "tool": {"flwr": {"app": FLOWER_APP}}}
        bundle, _ = build_fab_from_files({"pyproject.toml": tomli_w.dumps(table).encode()})
        request = api.StartRunRequest(
            fab=Fab(hash_str=hashlib.sha256(bundle).hexdigest(), content=bundle),
            override_config=user_config_to_proto(config),
        )
        with self._calling():
            return self._api.StartRun(request).run_id

    def ending(self, flower_run: int) -> str | None:
        """How Flower says that the run ended, or None while it has not."""
        with self._calling():
            runs = self._api.ListRuns(api.ListRunsRequest(run_id=flower_run)).run_dict
        status = runs[flower_run].status
        return status.details or status.sub_status if status.status == Status.FINISHED else None

    def stop(self, run_id: str) -> None:
        """Stop whatever is driving this run of ours, and with it the sites' work on it."""
        with self._calling():
            runs = self._api.ListRuns(api.ListRunsRequest(limit=100)).run_dict
        for flower_run, run in runs.items():
            ours = user_config_from_proto(run.override_config).get("resume") == run_id
            if ours and run.status.status != Status.FINISHED:
                with suppress(httpx.HTTPError):  # It may just have ended by itself.
                    self._api.StopRun(api.StopRunRequest(run_id=flower_run))

    @contextmanager
    def _calling(self) -> Iterator[None]:
        try:
            yield
        except httpx.HTTPStatusError as error:
            status = error.response.status_code
            lacking = " without its credential" if status == httpx.codes.UNAUTHORIZED else ""
            raise ControlError(
                f"{self.address} refuses a control request{lacking} (HTTP {status})."
            ) from error
        except (httpx.HTTPError, ValueError) as error:
            cause = str(error).rstrip(".") or type(error).__name__
            raise ControlError(f"No SuperLink answers at {self.address} ({cause}).") from error


def describe_for_flwr(deployment: Deployment, address: str, credential: str) -> None:
    """With FLWR_HOME at the state folder, Flower's own commands then find it and are let in."""
    connection = {"address": address, "root-certificates": str(deployment.authority)}
    table = {"superlink": {"default": "fedsim", "fedsim": connection}}
    write_atomically(deployment.state / "config.toml", tomli_w.dumps(table).encode())
    store = FileCredentialStore(deployment.state / "credentials.yaml")
    store.set(cli.AUTHN_TYPE_STORE_KEY % address, AuthnType.OIDC.encode())
    for key in (cli.ACCESS_TOKEN_STORE_KEY, cli.REFRESH_TOKEN_STORE_KEY):
        store.set(key % address, credential.encode())
