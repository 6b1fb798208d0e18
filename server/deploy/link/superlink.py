"""Flower's SuperLink, closed to whoever lacks the deployment's credential.

Flower's own program lets every user of the machine start runs and enrol nodes. This one takes the
same arguments, and leans on Flower's internals.
"""

import hmac
import os
from dataclasses import dataclass
from http import HTTPStatus

import uvicorn
from flwr.common.constant import FLWR_INTERNAL_GRPC_CONTROL_API, FLWR_INTERNAL_GRPC_FLEET_API
from flwr.supercore.logger import console_handler
from flwr.superlink.cli.flower_superlink import SuperLinkLifespan, _parse_superlink_lifespan_config
from flwr.superlink.main import create_app
from starlette.datastructures import Headers
from starlette.responses import PlainTextResponse
from starlette.types import ASGIApp, Receive, Scope, Send

# There Flower itself wants a task's token. It gives one only for a call signed with the credential.
_RUNTIME = "/v1/runtime/"


@dataclass(frozen=True)
class Guard:
    app: ASGIApp
    credential: bytes

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        app = self.app
        if scope["type"] != "lifespan" and not scope["path"].startswith(_RUNTIME):
            shown = Headers(scope=scope).get("authorization", "").encode()
            if not hmac.compare_digest(shown, b"Bearer " + self.credential):
                app = PlainTextResponse("The credential is needed.", HTTPStatus.UNAUTHORIZED)
        await app(scope, receive, send)


def main() -> None:
    for switch in (FLWR_INTERNAL_GRPC_CONTROL_API, FLWR_INTERNAL_GRPC_FLEET_API):
        os.environ.pop(switch, None)  # Each would open a port that has no guard.
    config = _parse_superlink_lifespan_config()
    assert config.superexec_auth_secret, "the credential is given as the SuperExec's secret"
    uvicorn.run(
        Guard(create_app(config, SuperLinkLifespan), config.superexec_auth_secret),
        host=config.host,
        port=config.port,
        ssl_certfile=config.ssl_certfile,
        ssl_keyfile=config.ssl_keyfile,
        ws="none",
        log_level=console_handler.level,
    )
