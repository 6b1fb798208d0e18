"""The one public port. It passes the fleet calls of registered sites on, and nothing else.

The SuperLink serves its control API on the same port as the fleet's. So it stays on loopback,
behind this.
"""

import socket
import ssl
import threading
from base64 import b64encode
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from http import HTTPStatus
from pathlib import Path

import httpx
import uvicorn
from flwr.proto.fleet_pb2 import PullMessagesResponse, PushMessagesRequest
from flwr.supercore.constant import FLEET_HTTP_PUBLIC_KEY_HEADER
from google.protobuf.message import DecodeError
from starlette.requests import ClientDisconnect, Request
from starlette.responses import PlainTextResponse, Response
from starlette.types import Receive, Scope, Send

from fedsim.hosting.addresses import LOOPBACK
from fedsim.protocol import MAX_HEADER_BYTES, MAX_MESSAGE_BYTES
from server.deploy.setup import certificates

MAX_BODY_BYTES = 2 * MAX_HEADER_BYTES
"""Flower sends a header whole, and tensors in pieces of 5 MiB."""

_PUSH_MESSAGES, _PUSH_OBJECT = "/v1/fleet/push-messages", "/v1/fleet/push-object"
_PULL_MESSAGES, _PULL_OBJECT = "/v1/fleet/pull-messages", "/v1/fleet/pull-object"
_PATHS = {
    _PULL_MESSAGES,
    _PULL_OBJECT,
    _PUSH_MESSAGES,
    _PUSH_OBJECT,
    "/v1/fleet/activate-node",
    "/v1/fleet/confirm-message-received",
    "/v1/fleet/deactivate-node",
    "/v1/fleet/get-fab",
    "/v1/fleet/get-run",
    "/v1/fleet/send-node-heartbeat",
}


class Gateway:
    """An ASGI application. The SuperLink checks the signatures; this spares it strangers."""

    def __init__(self, superlink: httpx.AsyncClient) -> None:
        self._superlink = superlink
        self._keys: set[str] | None = None
        self._uploaded: Counter[str] = Counter()
        self._offers: defaultdict[str, dict[bytes, bytes]] = defaultdict(dict)

    def admit(self, keys: Iterable[bytes] | None) -> None:
        """From now on, the holders of these keys. With None, all are told to come back later."""
        self._keys = None if keys is None else {b64encode(key).decode() for key in keys}
        if keys is None:  # The next SuperLink knows nothing of them.
            self._offers = defaultdict(dict)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            response = await self._answer(Request(scope, receive))
        except ClientDisconnect:
            return
        if isinstance(response, HTTPStatus):
            response = PlainTextResponse(response.phrase, response, {"connection": "close"})
        await response(scope, receive, send)

    async def _answer(self, request: Request) -> Response | HTTPStatus:
        path, key = request.scope["path"], request.headers.get(FLEET_HTTP_PUBLIC_KEY_HEADER, "")
        if request.method != "POST" or path not in _PATHS:
            return HTTPStatus.NOT_FOUND
        if (admitted := self._keys) is None:
            return HTTPStatus.SERVICE_UNAVAILABLE
        if key not in admitted:
            return HTTPStatus.UNAUTHORIZED
        body = bytearray()
        async for chunk in request.stream():
            body += chunk
            if len(body) > MAX_BODY_BYTES:
                return HTTPStatus.REQUEST_ENTITY_TOO_LARGE
        if path == _PUSH_OBJECT and self._uploaded[key] > MAX_MESSAGE_BYTES:
            return HTTPStatus.REQUEST_ENTITY_TOO_LARGE
        if path == _PUSH_MESSAGES and not _only_own_replies(bytes(body)):
            return HTTPStatus.FORBIDDEN
        headers = [
            (name, value)
            for name, value in request.headers.raw
            if name in (b"accept", b"content-type") or name.startswith(b"flwr-")
        ]
        try:
            answer = await self._superlink.post(path, content=bytes(body), headers=headers)
        except httpx.HTTPError:
            return HTTPStatus.SERVICE_UNAVAILABLE
        if answer.is_success and path == _PUSH_MESSAGES:
            self._uploaded[key] = 0
        elif answer.is_success and path == _PUSH_OBJECT:
            self._uploaded[key] += len(body)
        content = answer.content
        if answer.is_success and path == _PULL_MESSAGES:
            content = self._oldest_offer(key, content)
        elif answer.status_code != HTTPStatus.UNAUTHORIZED and path == _PULL_OBJECT:
            for name in [name for name in self._offers[key] if name in body]:
                del self._offers[key][name]
        return Response(content, answer.status_code, None, answer.headers.get("content-type"))

    def _oldest_offer(self, key: str, answer: bytes) -> bytes:
        """The SuperLink offers a request once, and that answer may never reach the site.

        So it is offered again until the site asks for its content by its id.
        """
        for message in PullMessagesResponse.FromString(answer).messages_list:
            self._offers[key][message.metadata.message_id.encode()] = answer
        return next(iter(self._offers[key].values()), answer)


def _only_own_replies(body: bytes) -> bool:
    """Flower would let a node write in the name of another node, or of the server."""
    try:
        push = PushMessagesRequest.FromString(body)
    except DecodeError:
        return False
    return all(
        message.metadata.src_node_id == push.node.node_id and message.metadata.reply_to_message_id
        for message in push.messages_list
    )


@contextmanager
def open_gateway(
    public: socket.socket, folder: Path, control_port: int, credential: str
) -> Iterator[Gateway]:
    """Serve on a thread, with the certificates in `folder`."""
    superlink = httpx.AsyncClient(
        base_url=f"https://{LOOPBACK}:{control_port}",
        verify=ssl.create_default_context(cafile=folder / certificates.AUTHORITY),
        headers={"authorization": f"Bearer {credential}"},
        trust_env=False,
        timeout=60,
        # Shorter than the SuperLink's, which could close a connection just as we use it.
        limits=httpx.Limits(keepalive_expiry=2),
    )
    gateway = Gateway(superlink)
    config = uvicorn.Config(
        gateway,
        ssl_certfile=folder / certificates.CERTIFICATE,
        ssl_keyfile=folder / certificates.KEY,
        ssl_ciphers="ECDHE+AESGCM:ECDHE+CHACHA20",
        lifespan="off",
        ws="none",
        log_level="error",
        server_header=False,
        timeout_keep_alive=30,
        timeout_graceful_shutdown=2,
    )
    server = uvicorn.Server(config)
    thread = threading.Thread(target=server.run, args=([public],), daemon=True)
    thread.start()
    try:
        yield gateway
    finally:
        server.should_exit = True
        thread.join()
