"""The text of compose.yaml and its GPU override. Users' text enters only quoted, or as a slug."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from textwrap import indent

import yaml

Mounts = Mapping[str, Path]
"""Paths in a container, and the host's paths that appear there, read-only."""

SIGNATURE = "# Written by `fedsim deploy compose`."

_HEAD = """\
{signature} Start it with `docker compose up`.
name: {project}

x-fedsim: &fedsim
  image: {project}-image
  pull_policy: never
  labels: {{fedsim.plan: "{revision}"}} # Another plan has other keys, so all must start anew.
  init: true
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]

x-health: &health
  interval: 10s
  timeout: 20s
  start_period: 10m

x-store: &store
  FEDSIM_DATABASE_URL: postgresql+psycopg://fedsim@/fedsim?host=/socket
  HF_HUB_OFFLINE: "1"

x-hospital: &hospital
  <<: *fedsim
  command: [fedsim, site, serve, /kit]
  environment: {{HF_HUB_OFFLINE: "1"}}
  networks: [fleet]
  restart: unless-stopped
  depends_on:
    superlink: {{condition: service_healthy}}
  healthcheck:
    <<: *health
    test: find /kit/state/alive -mmin -1 | grep -q .

services:
  # Once: the weights, the certificates, and each hospital's kit.
  prepare:
    <<: *fedsim
    build:
      context: {context}
      args: {{{build_arguments}}}
    command: [python, -m, server.deploy.container, prepare, {source}]
    networks: [outside]
    volumes:
      - server:/server
      - weights:/weights
{prepared}
  # Reached through a socket in a volume, so it needs no network and no password.
  database:
    image: postgres:17-bookworm
    user: postgres
    network_mode: none
    restart: unless-stopped
    environment: {{POSTGRES_USER: fedsim, POSTGRES_HOST_AUTH_METHOD: trust}}
    volumes:
      - database:/var/lib/postgresql/data
      - socket:/var/run/postgresql
    healthcheck:
      <<: *health
      test: [CMD, pg_isready, --host, 127.0.0.1, --username, fedsim]

  # Hospitals reach only its fleet routes, over TLS and with their keys.
  superlink:
    <<: *fedsim
    command: [fedsim, deploy, serve, /server]
    environment: *store
    networks: [fleet]
    restart: unless-stopped
    volumes:
      - server:/server
      - results:/results
      - socket:/socket
{models}\
    depends_on:
      prepare: {{condition: service_completed_successfully}}
      database: {{condition: service_healthy}}
    healthcheck:
      <<: *health
      test: find /server/state/alive -mmin -1 | grep -q .

  # Starts the run, or resumes it, or prints it if it is finished.
  run:
    <<: *fedsim
    command: [python, -m, server.deploy.container, run]
    environment: *store
    network_mode: service:superlink # The control API listens on its loopback alone.
    restart: on-failure:3
    volumes:
      - server:/server:ro
      - results:/results
      - socket:/socket
{models}\
    depends_on:
      superlink: {{condition: service_healthy}}
{awaited}
  dashboard:
    <<: *fedsim
    command: [fedsim, dashboard, --address, 0.0.0.0]
    environment: *store
    networks: [outside]
    ports: ["127.0.0.1:8501:8501"]
    restart: unless-stopped
    volumes:
      - results:/results
      - socket:/socket
      - weights:/weights:ro
{models}\
    depends_on:
      prepare: {{condition: service_completed_successfully}}
      database: {{condition: service_healthy}}
    healthcheck:
      <<: *health
      test:
        - CMD
        - python
        - -c
        - import http.client as h; c = h.HTTPConnection('127.0.0.1', 8501);
          c.request('GET', '/_stcore/health'); exit(c.getresponse().status != 200)

  # The hospitals take turns through a lock in `turns`, so one model is in memory at a time.
{hospitals}\
networks:
  fleet: {{internal: true}}
  outside:

volumes:
{volumes}"""

_HOSPITAL = """\
  {service}:
    <<: *hospital
    volumes:
{data}\
      - {service}.kit:/kit
      - weights:/weights:ro
      - turns:/turns
{models}
"""

_GPU = """\
# Gives the hospitals an NVIDIA GPU, and the image a CUDA build of torch:
#     docker compose -f compose.yaml -f compose.gpu.yaml up --build

x-gpu: &gpu
  deploy:
    resources:
      reservations:
        devices: [{{driver: nvidia, count: 1, capabilities: [gpu]}}]

services:
  prepare:
    build:
      args: {{TORCH: cu130}}
{hospitals}"""


@dataclass(frozen=True)
class Hospital:
    service: str
    data: Mounts
    """Empty for a demo, whose data is generated into a volume."""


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
    hospitals: Sequence[Hospital]
    models: Mounts
    user: Mapping[str, int]
    """UID and GID, where the containers must be able to read what this user can."""

    def files(self) -> dict[str, str]:
        gpus = "".join(f"  {hospital.service}: *gpu\n" for hospital in self.hospitals)
        return {"compose.yaml": self._main(), "compose.gpu.yaml": _GPU.format(hospitals=gpus)}

    def _main(self) -> str:
        volumes = ["database", "results", "server", "socket", "turns", "weights"]
        prepared, hospitals, models = _binds(self.prepared), "", _items(_binds(self.models))
        for number, hospital in enumerate(self.hospitals, start=1):
            service = hospital.service
            for part in ["kit"] if hospital.data else ["data", "kit"]:
                volumes.append(f"{service}.{part}")
                prepared.append(f"{service}.{part}:/sites/{number}/{part}")
            data = _items(_binds(hospital.data) or [f"{service}.data:/data:ro"])
            hospitals += _HOSPITAL.format(service=service, data=data, models=models)
        arguments = {"SITES": len(self.hospitals), **self.user}
        awaited = (f"{site.service}: {{condition: service_healthy}}\n" for site in self.hospitals)
        return _HEAD.format(
            signature=SIGNATURE,
            project=self.name,
            context=self.context,
            build_arguments=", ".join(f"{name}: {value}" for name, value in arguments.items()),
            source=self.source,
            revision=self.revision,
            prepared=_items(prepared) + models,
            models=models,
            awaited=indent("".join(awaited), " " * 6),
            hospitals=hospitals,
            volumes="".join(f"  {volume}:\n" for volume in volumes),
        )


def _items(lines: Iterable[str]) -> str:
    return "".join(f"      - {line}\n" for line in lines)


def _binds(mounts: Mounts) -> list[str]:
    return [
        f"{{type: bind, source: {_quoted(source)}, target: {_quoted(target)}, read_only: true}}"
        for target, source in mounts.items()
    ]


def _quoted(text: object) -> str:
    """As a YAML string in which Compose finds no variable."""
    escaped = str(text).replace("$", "$$")
    quoted: str = yaml.safe_dump(escaped, default_style='"', width=math.inf, allow_unicode=True)
    return quoted.strip()
