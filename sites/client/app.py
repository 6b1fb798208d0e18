"""The Flower ClientApp: one site. No reply depends on what it holds from an earlier message.

A node's config is that of a `Kit`, or in the embedded runtime that of a `Host`. torch is imported
only when there is work for it.
"""

import logging
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial

from filelock import FileLock
from flwr.app import Context, Message
from flwr.clientapp import ClientApp

from fedsim import protocol
from fedsim.errors import InputError
from fedsim.protocol import checked_size
from sites.client import memo, outbox
from sites.client.kit import Host, Kit, NotAllowedError
from sites.client.releases import Failure, Reply
from sites.errors import DataChangedError, DataError, StateLostError
from sites.privacy.account import AccountError, AllowanceError, BudgetError
from sites.privacy.policy import ExactCountsError, NoNoiseError
from sites.privacy.summing import SumError

ErrorLog = Callable[[str, Exception], None]
_Work = Callable[[Host, protocol.Request, memo.Received], Reply]

_log = logging.getLogger("sites")


class _BadRequestError(ValueError):
    """What the server sent is malformed, or too large."""


# The first that fits.
_CODES = {
    _BadRequestError: "bad_request",
    FloatingPointError: "diverged",
    outbox.HeldBackError: "held_back",
    NotAllowedError: "not_allowed",
    NoNoiseError: "needs_noise",
    ExactCountsError: "exact_counts",
    AllowanceError: "spent",
    AccountError: "account",
    SumError: "secure_sum",
    DataChangedError: "data_changed",
    InputError: "bad_input",
    StateLostError: "state_lost",
    MemoryError: "out_of_memory",
}


def create_app(log_error: ErrorLog, host_type: type[Host] = Host) -> ClientApp:
    """`log_error` gets the site's name and each error in full, unlike the server."""
    client = ClientApp()
    for kind in protocol.REQUESTS:
        category, action = kind.split(".")
        getattr(client, category)(action)(partial(_handle, host_type, log_error, _answer))
    return client


def report_crash(message: Message, context: Context) -> Message:
    """The reply of a deployed site whose ClientApp died."""
    return _handle(Kit, _log_error, _crashed, message, context)


def _handle(
    host_type: type[Host], log_error: ErrorLog, work: _Work, message: Message, context: Context
) -> Message:
    """No error may escape: Flower would send its text, file names and all."""
    try:
        host, request = host_type.open(context.node_config), None
        try:
            request, arrays = _open(message)
            return outbox.send(host, work(host, request, arrays), request, message)
        except Exception as error:
            log_error(host.site.name, error)
            return outbox.send(host, _failure(host, error), request, message)
    except Exception as error:
        _log.error("%s", error, exc_info=not isinstance(error, InputError | OSError))
        return outbox.silence(message)


def _open(message: Message) -> tuple[protocol.Request, memo.Received]:
    try:
        text = str(message.content.config_records["header"]["json"])
        arrays = message.content.array_records["tensors"]
        checked_size(text, arrays.count_bytes())
        request = protocol.REQUESTS[message.metadata.message_type].model_validate_json(text)
        return request, memo.received(arrays)
    except (KeyError, ValueError, TypeError, EOFError, MemoryError) as error:
        raise _BadRequestError(f"The server's request was refused: {error!r:.300}") from error


def _answer(host: Host, request: protocol.Request, arrays: memo.Received) -> Reply:
    settings = host.resolve(request.settings)
    from fedsim.backbone import memory_errors
    from sites.client.guarded import site_of

    with FileLock(host.lock) if host.lock else nullcontext(), memory_errors():
        return site_of(host, request, settings).answer(arrays.tensors(request, settings))


def _crashed(*_: object) -> Reply:
    raise ChildProcessError("The server is told of an unexpected error.")


def _failure(host: Host, error: Exception) -> Reply:
    site = host.site.name
    if isinstance(error, BudgetError):
        over = protocol.OverBudget(site=site, code="over_budget", left=error.left)
        return Failure(protocol.OverBudget).of(over)
    count = len(error.problems) if isinstance(error, DataError) and host.privacy.exact_counts else 1
    code = next((code for kind, code in _CODES.items() if isinstance(error, kind)), "internal")
    header = protocol.Failure.model_validate({"site": site, "code": code, "count": count})
    return Failure().of(header)


def _log_error(_site: str, error: Exception) -> None:
    _log.error("%s", error, exc_info=not isinstance(error, InputError | _BadRequestError))


app = create_app(_log_error, Kit)
