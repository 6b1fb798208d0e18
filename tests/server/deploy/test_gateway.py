"""What the public port passes on, with a stand-in for the SuperLink behind it."""

import asyncio
from base64 import b64encode

import httpx
import pytest
from flwr.proto.fleet_pb2 import PullMessagesResponse, PushMessagesRequest
from flwr.proto.message_pb2 import Message, Metadata, PullObjectRequest
from flwr.proto.node_pb2 import Node

from server.deploy.link import gateway

KEY = b"a registered key"


@pytest.fixture
def door():
    passed = []

    def superlink(request):
        passed.append(request.url.path)
        return httpx.Response(200)

    behind = httpx.AsyncClient(transport=httpx.MockTransport(superlink), base_url="https://link")
    app = gateway.Gateway(behind)
    app.admit([KEY])

    def call(path, body=b"", key=KEY, method="POST"):
        """The status, which is 200 if and only if the SuperLink was asked."""
        client = httpx.AsyncClient(transport=httpx.ASGITransport(app), base_url="https://door")
        headers = {"flwr-public-key": b64encode(key).decode()}
        passed.clear()
        status = asyncio.run(
            client.request(method, path, content=body, headers=headers)
        ).status_code
        assert passed == ([path] if status == 200 else [])
        return status

    return call


def reply(sender, to_message="a request"):
    message = Message(metadata=Metadata(src_node_id=sender, reply_to_message_id=to_message))
    return PushMessagesRequest(node=Node(node_id=7), messages_list=[message]).SerializeToString()


def test_only_fleet_calls_of_registered_keys_pass(door):
    assert door("/v1/fleet/pull-messages") == 200
    assert door("/v1/fleet/pull-messages", key=b"another") == 401
    assert door("/v1/fleet/pull-messages", method="GET") == 404
    for path in ("control/start-run", "fleet/register-node", "fleet/%2e%2e/control/start-run"):
        assert door(f"/v1/{path}") == 404


def test_a_node_sends_only_replies_and_only_in_its_own_name(door):
    assert door("/v1/fleet/push-messages", reply(7)) == 200
    for body in (reply(8), reply(1, ""), reply(7, ""), b"\xff"):
        assert door("/v1/fleet/push-messages", body) == 403


def test_a_request_and_a_message_are_limited_in_size(door, monkeypatch):
    monkeypatch.setattr(gateway, "MAX_BODY_BYTES", 100)
    monkeypatch.setattr(gateway, "MAX_MESSAGE_BYTES", 250)
    assert door("/v1/fleet/push-object", bytes(101)) == 413
    assert [door("/v1/fleet/push-object", bytes(100)) for _ in range(4)] == [200, 200, 200, 413]
    door("/v1/fleet/push-messages", reply(7))
    assert door("/v1/fleet/push-object", bytes(100)) == 200


def test_a_request_is_offered_until_the_site_itself_asks_for_its_content():
    first, second = (
        PullMessagesResponse(messages_list=[Message(metadata=Metadata(message_id=name))])
        for name in ("a" * 64, "b" * 64)
    )
    queue = [first.SerializeToString(), second.SerializeToString()]

    def superlink(request):
        if "flwr-signature" not in request.headers:
            return httpx.Response(401)
        polled = queue and request.url.path.endswith("pull-messages")
        return httpx.Response(200, content=queue.pop(0) if polled else b"")

    behind = httpx.AsyncClient(transport=httpx.MockTransport(superlink), base_url="https://link")
    (app := gateway.Gateway(behind)).admit([KEY])

    def call(name, about="", signed=True):
        client = httpx.AsyncClient(transport=httpx.ASGITransport(app), base_url="https://door")
        headers = {"flwr-public-key": b64encode(KEY).decode()}
        headers |= {"flwr-signature": "good"} if signed else {}
        body = PullObjectRequest(object_id=about * 64).SerializeToString()
        answer = asyncio.run(client.post(f"/v1/fleet/{name}", content=body, headers=headers))
        return PullMessagesResponse.FromString(answer.content)

    assert call("pull-messages") == first
    assert not call("pull-messages", signed=False).messages_list
    call("pull-object", "a", signed=False)
    assert call("pull-messages") == first
    call("pull-object", "a")
    assert call("pull-messages") == second
    call("pull-object", "b")
    assert not call("pull-messages").messages_list
