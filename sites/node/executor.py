"""Take messages from a SuperNode and give it the replies, in place of Flower's SuperExec.

Flower's own would install and run whatever code came with the run. This one never opens that
bundle: a site runs only the fedsim that it has installed. It leans on Flower's internals.
"""

from collections.abc import Callable
from contextlib import suppress

import httpx
from flwr.app import Context, Message
from flwr.common.constant import SubStatus
from flwr.proto.message_pb2 import PullObjectRequest, PullObjectResponse
from flwr.proto.runtime_pb2 import AcquireTaskRequest, SendTaskHeartbeatRequest
from flwr.supercore.constant import TaskType
from flwr.supercore.heartbeat import HeartbeatSender
from flwr.supercore.inflatable.inflatable_utils import ObjectPullError
from flwr.supercore.interceptors import RuntimeTokenHttpInterceptor, SuperExecAuthHttpInterceptor
from flwr.supercore.runtime import RuntimeHttpClient
from flwr.supernode.runtime.run_clientapp import pull_task_input, push_message, push_task_output

from fedsim.processes import LOOPBACK

Answer = Callable[[Message, Context], Message | None]
HasEnded = Callable[[int, int], bool]
"""Given the ids of this node and of a run of Flower's."""


class TaskDroppedError(Exception):
    """A task has no reply. The SuperNode would wait for one, so it must be started again."""


class _Task(RuntimeHttpClient):
    """If a run ends while its message is arriving, Flower goes on waiting for the rest."""

    def __init__(self, url: str, token: str, has_ended: HasEnded) -> None:
        super().__init__(url, interceptors=[RuntimeTokenHttpInterceptor(token)])
        self._has_ended = has_ended

    def PullObject(self, request: PullObjectRequest) -> PullObjectResponse:
        response = super().PullObject(request)
        if not response.object_available and self._has_ended(request.node.node_id, request.run_id):
            raise TaskDroppedError("A run ended while its message was arriving.")
        return response


class Executor:
    def __init__(self, port: int, secret: bytes, has_ended: HasEnded) -> None:
        self._url, self._has_ended = f"http://{LOOPBACK}:{port}", has_ended
        signer = SuperExecAuthHttpInterceptor(
            master_secret=secret, protected_methods={"/flwr.proto.Runtime/AcquireTask"}
        )
        self._tasks = RuntimeHttpClient(self._url, interceptors=[signer])

    def close(self) -> None:
        self._tasks.close()

    def step(self, answer: Answer) -> bool:
        """Do the next task, if there is one. False while the SuperNode is not listening."""
        request = AcquireTaskRequest(supported_task_types=[TaskType.CLIENT_APP])
        try:
            token = self._tasks.AcquireTask(request).token
        except httpx.HTTPError:
            return False
        if token:
            with _Task(self._url, token, self._has_ended) as task:
                _do(task, answer)
        return True


def _do(task: RuntimeHttpClient, answer: Answer) -> None:
    def beat() -> bool:
        with suppress(httpx.HTTPError):
            task.SendTaskHeartbeat(SendTaskHeartbeatRequest())
        return True

    heartbeat = HeartbeatSender(beat)
    heartbeat.start()
    try:
        message, context, _run, _bundle = pull_task_input(task)
        if (reply := answer(message, context)) is None:
            raise TaskDroppedError("The server no longer waits for this answer.")
        push_message(task, reply, context)
        push_task_output(task, None, SubStatus.COMPLETED, "")
    except (httpx.HTTPError, ObjectPullError, RuntimeError, ValueError, TypeError) as error:
        raise TaskDroppedError(f"A message was lost on its way ({error}).") from error
    finally:
        heartbeat.stop()
