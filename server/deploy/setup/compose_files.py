"""What compose.yaml and its GPU override say."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

Mounts = Mapping[str, Path]
"""Paths in a container, and the host's paths that appear there, read-only."""

SIGNATURE = "# Written by `fedsim deploy compose`."

_HEAD = f"""\
{SIGNATURE} Start it with `docker compose up`.
#
#   prepare     Once: the weights, the certificates, and each hospital's kit.
#   database    Reached through a socket in a volume, so it needs no network and no password.
#   superlink   Hospitals reach only its fleet routes, over TLS and with their keys.
#   run         Starts the run, or resumes it, or prints it if it is finished. It shares the
#               SuperLink's network, as the control API listens on its loopback alone.
#   dashboard   At http://127.0.0.1:8501.
#   hospital-*  They take turns through a lock in `turns`, so one model is in memory at a time.
#
# Another plan has other keys, so all must start anew. The label fedsim.plan sees to that.
"""
_GPU_HEAD = """\
# Gives the hospitals an NVIDIA GPU, and the image a CUDA build of torch:
#     docker compose -f compose.yaml -f compose.gpu.yaml up --build
"""

_OFFLINE = {"HF_HUB_OFFLINE": "1"}
_STORE = {"FEDSIM_DATABASE_URL": "postgresql+psycopg://fedsim@/fedsim?host=/socket", **_OFFLINE}
_STORE_VOLUMES = ["results:/results", "socket:/socket"]
_HEALTHY = {"condition": "service_healthy"}
_PREPARED = {"prepare": {"condition": "service_completed_successfully"}, "database": _HEALTHY}
_DASHBOARD_ANSWERS = (
    "import http.client as h; c = h.HTTPConnection('127.0.0.1', 8501); "
    "c.request('GET', '/_stcore/health'); exit(c.getresponse().status != 200)"
)


@dataclass(frozen=True)
class Project:
    name: str
    context: str
    """The folder that the image is built from."""
    source: str
    """What `prepare` is given: a demo's name, or where `prepared` puts the plan."""
    revision: str
    """Changes with the plan."""
    prepared: Mounts
    hospitals: Mapping[str, Mounts]
    """Each one's service and its data. A demo has none, as that is generated into a volume."""
    models: Mounts
    user: Mapping[str, int]
    """UID and GID, where the containers must be able to read what this user can."""

    def files(self) -> dict[str, str]:
        volumes = ["database", "results", "server", "socket", "turns", "weights"]
        main = {
            "name": self.name,
            "services": self._server() | {name: self._hospital(name) for name in self.hospitals},
            "networks": {"fleet": {"internal": True}, "outside": {}},
            "volumes": {name: {} for name in [*volumes, *self._site_volumes()]},
        }
        device = {"driver": "nvidia", "count": 1, "capabilities": ["gpu"]}
        gpu = {"deploy": {"resources": {"reservations": {"devices": [device]}}}}
        cuda = {"prepare": {"build": {"args": {"TORCH": "cu130"}}}}
        override = {"services": cuda | dict.fromkeys(self.hospitals, gpu)}
        return {"compose.yaml": _text(_HEAD, main), "compose.gpu.yaml": _text(_GPU_HEAD, override)}

    def _server(self) -> dict[str, Any]:
        container, arguments = "python -m server.deploy.container", {"SITES": len(self.hospitals)}
        sites = [f"{volume}:{target}" for volume, target in self._site_volumes().items()]
        return {
            "prepare": self._service(
                f"{container} prepare {self.source}",
                ["server:/server", "weights:/weights", *_binds(self.prepared), *sites],
                build={"context": self.context, "args": {**arguments, **self.user}},
                networks=["outside"],
            ),
            "database": {
                "image": "postgres:17-bookworm",
                "user": "postgres",
                "network_mode": "none",
                "restart": "unless-stopped",
                "environment": {"POSTGRES_USER": "fedsim", "POSTGRES_HOST_AUTH_METHOD": "trust"},
                "volumes": ["database:/var/lib/postgresql/data", "socket:/var/run/postgresql"],
                "healthcheck": _health(
                    ["CMD", "pg_isready", "--host", "127.0.0.1", "--username", "fedsim"]
                ),
            },
            "superlink": self._service(
                "fedsim deploy serve /server",
                ["server:/server", *_STORE_VOLUMES],
                environment=_STORE,
                networks=["fleet"],
                restart="unless-stopped",
                depends_on=_PREPARED,
                healthcheck=_alive("/server"),
            ),
            "run": self._service(
                f"{container} run",
                ["server:/server:ro", *_STORE_VOLUMES],
                environment=_STORE,
                network_mode="service:superlink",
                restart="on-failure:3",
                depends_on=dict.fromkeys(["superlink", *self.hospitals], _HEALTHY),
            ),
            "dashboard": self._service(
                "fedsim dashboard --address 0.0.0.0",
                [*_STORE_VOLUMES, "weights:/weights:ro"],
                environment=_STORE,
                networks=["outside"],
                ports=["127.0.0.1:8501:8501"],
                restart="unless-stopped",
                depends_on=_PREPARED,
                healthcheck=_health(["CMD", "python", "-c", _DASHBOARD_ANSWERS]),
            ),
        }

    def _hospital(self, name: str) -> dict[str, Any]:
        data = _binds(self.hospitals[name]) or [f"{name}.data:/data:ro"]
        return self._service(
            "fedsim site serve /kit",
            [*data, f"{name}.kit:/kit", "weights:/weights:ro", "turns:/turns"],
            environment=_OFFLINE,
            networks=["fleet"],
            restart="unless-stopped",
            depends_on={"superlink": _HEALTHY},
            healthcheck=_alive("/kit"),
        )

    def _service(self, command: str, volumes: list[Any], **rest: Any) -> dict[str, Any]:
        """One that runs fedsim's image."""
        return {
            "command": command.split(),
            **rest,
            "volumes": [*volumes, *_binds(self.models)],
            "image": f"{self.name}-image",
            "pull_policy": "never",
            # As a list: alone, Compose would read some revisions, such as 12e34, as numbers.
            "labels": [f"fedsim.plan={self.revision}"],
            "init": True,
            "cap_drop": ["ALL"],
            "security_opt": ["no-new-privileges:true"],
        }

    def _site_volumes(self) -> dict[str, str]:
        """The hospitals' volumes, and where `prepare` fills each."""
        return {
            f"{name}.{part}": f"/sites/{number}/{part}"
            for number, (name, data) in enumerate(self.hospitals.items(), start=1)
            for part in (["kit"] if data else ["data", "kit"])
        }


def _binds(mounts: Mounts) -> list[Any]:
    return [
        {"type": "bind", "source": str(source), "target": target, "read_only": True}
        for target, source in mounts.items()
    ]


def _health(test: str | list[str]) -> dict[str, Any]:
    return {"test": test, "interval": "10s", "timeout": "20s", "start_period": "10m"}


def _alive(folder: str) -> dict[str, Any]:
    return _health(f"find {folder}/state/alive -mmin -1 | grep -q .")


def _text(head: str, content: dict[str, Any]) -> str:
    """Compose finds no variable in it. The way through JSON also leaves YAML no part to alias."""
    escaped = json.dumps(content, ensure_ascii=False).replace("$", "$$")
    text = yaml.safe_dump(
        json.loads(escaped),
        default_flow_style=None,
        sort_keys=False,
        allow_unicode=escaped.isprintable(),  # Else some would be read back as line breaks.
    )
    # A blank line before each section and each service.
    return head + re.sub(r"(?m)(?<!services:\n)^(?=(  )?[\w-]+:$)", "\n", text)
