"""Start the ServerApp of each run that is submitted, in place of Flower's SuperExec.

That one puts a run's token on a command line, where every user of the machine could read it, and
then question the sites in the run's name.
"""

import secrets
import ssl
from contextlib import ExitStack, suppress
from subprocess import Popen

import httpx
from flwr.proto.runtime_pb2 import AcquireTaskRequest
from flwr.supercore.constant import TaskType
from flwr.supercore.interceptors import SuperExecAuthHttpInterceptor
from flwr.supercore.runtime import RuntimeHttpClient

from fedsim.hosting.processes import tethered
from fedsim.io.files import remove, write_atomically
from server.deploy.setup.deployment import Deployment

_SERVERAPP = "flwr.superlink.cli:flwr_serverapp"
_GRACE_SECONDS = 2


class Executor:
    def __init__(self, deployment: Deployment, address: str, credential: str) -> None:
        self._deployment, self._address = deployment, address
        signer = SuperExecAuthHttpInterceptor(
            master_secret=credential.encode(), protected_methods={"/flwr.proto.Runtime/AcquireTask"}
        )
        self._tasks = RuntimeHttpClient(
            f"https://{address}",
            interceptors=[signer],
            verify=ssl.create_default_context(cafile=deployment.authority),
        )
        self._running: dict[Popen[bytes], ExitStack] = {}
        for stale in deployment.state.glob("task-*"):
            remove(stale)

    def close(self) -> None:
        """End the ServerApps too."""
        self._tasks.close()
        for held in self._running.values():
            held.close()

    def step(self) -> None:
        for ended in [process for process in self._running if process.poll() is not None]:
            self._running.pop(ended).close()
        request = AcquireTaskRequest(supported_task_types=[TaskType.SERVER_APP])
        with suppress(httpx.HTTPError):
            if token := self._tasks.AcquireTask(request).token:
                self._start(token)

    def _start(self, token: str) -> None:
        deployment, held = self._deployment, ExitStack()
        file = deployment.state / f"task-{secrets.token_hex(4)}"
        write_atomically(file, token.encode(), secret=True)
        held.callback(remove, file)
        arguments = [
            *("--runtime-api-address", self._address, "--token-file", file),
            *("--root-certificates", deployment.authority),
        ]
        place = {"FEDSIM_DEPLOYMENT": str(deployment.folder)}
        serverapp = tethered(
            _SERVERAPP, arguments, deployment.state, _GRACE_SECONDS, quiet=True, environment=place
        )
        self._running[held.enter_context(serverapp)] = held
