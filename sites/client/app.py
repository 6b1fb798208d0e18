"""The Flower ClientApp: one site. It keeps nothing in memory between messages.

A deployed node's config names its `kit`. In the embedded runtime it holds `site` (a `SiteSpec` as
JSON), `cache` and `device`. torch is imported only when there is work for it.
"""

import hashlib
import json
import logging
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from datetime import UTC, datetime
from functools import partial
from pathlib import Path

import numpy as np
from filelock import FileLock
from flwr.app import Array, ArrayRecord, ConfigRecord, Context, Error, Message, RecordDict
from flwr.clientapp import ClientApp

from fedsim import protocol
from fedsim.errors import InputError
from fedsim.hosting.wire import checked_size
from sites.cache.folder import cache_folder
from sites.catalogue.federation import SiteSpec
from sites.client import ledger
from sites.client.kit import Kit, NotAllowedError
from sites.errors import DataChangedError, DataError, StateLostError

ErrorLog = Callable[[str, Exception], None]
_Handler = Callable[[Message, Context], Message]

_log = logging.getLogger("sites")


class _BadRequestError(ValueError):
    """What the server sent is malformed, or too large."""


# The first that fits.
_CODES = {
    _BadRequestError: "bad_request",
    NotAllowedError: "not_allowed",
    DataChangedError: "data_changed",
    InputError: "bad_input",
    StateLostError: "state_lost",
    FloatingPointError: "diverged",
    MemoryError: "out_of_memory",
}


def _request_types(base: type[protocol.Request]) -> Iterator[type[protocol.Request]]:
    for kind in base.__subclasses__():
        yield from [kind] if "kind" in vars(kind) else []
        yield from _request_types(kind)


# `Site` answers each with the method of its name, in lower case.
_REQUESTS = {request.kind: request for request in _request_types(protocol.Request)}


def create_app(log_error: ErrorLog) -> ClientApp:
    """For the embedded runtime. `log_error` gets each error in full, unlike the server."""

    def handle(message: Message, context: Context) -> Message:
        node = context.node_config
        spec = SiteSpec.model_validate_json(str(node["site"]))
        try:
            request, arrays = _open(message)
            content = _answer(spec, Path(str(node["cache"])), str(node["device"]), request, arrays)
        except Exception as error:
            log_error(spec.name, error)
            content = _failure(spec.name, error)
        return Message(content, reply_to=message)

    return _client_app(handle)


def report_crash(message: Message, context: Context) -> Message:
    """The reply of a deployed site whose ClientApp died."""
    return _deployed(_crashed, message, context)


def _client_app(handle: _Handler) -> ClientApp:
    client = ClientApp()
    for kind in _REQUESTS:
        category, action = kind.split(".")
        getattr(client, category)(action)(handle)
    return client


def _deployed(
    work: Callable[[Kit, protocol.Request, ArrayRecord], RecordDict],
    message: Message,
    context: Context,
) -> Message:
    """No error may escape: Flower would send its text, file names and all."""
    try:
        kit, request = Kit.open(context.node_config), None
        try:
            request, arrays = _open(message)
            content = work(kit, request, arrays)
        except Exception as error:
            _log.error("%s", error, exc_info=not isinstance(error, InputError | _BadRequestError))
            content = _failure(kit.site.name, error)
        _record(kit, request, content)
    except Exception as error:  # Without its kit or its ledger, a site says nothing at all.
        _log.error("%s", error, exc_info=not isinstance(error, InputError | OSError))
        return Message(Error(0), reply_to=message)
    return Message(content, reply_to=message)


def _work(kit: Kit, request: protocol.Request, arrays: ArrayRecord) -> RecordDict:
    request = request.model_copy(update={"settings": kit.localise(request.settings)})
    with FileLock(kit.lock) if kit.lock else nullcontext():
        return _answer(kit.site, cache_folder(kit.cache), kit.device, request, arrays)


def _crashed(*_: object) -> RecordDict:
    raise ChildProcessError("The server is told of an unexpected error.")


def _open(message: Message) -> tuple[protocol.Request, ArrayRecord]:
    try:
        text = str(message.content.config_records["header"]["json"])
        arrays = message.content.array_records["tensors"]
        checked_size(text, arrays.count_bytes())
        request = _REQUESTS[message.metadata.message_type].model_validate_json(text)
        for values in map(Array.numpy, arrays.values()):
            if values.dtype.kind not in "biuf" or np.isnan(values).any():
                raise ValueError("its tensors hold something other than numbers")
    except (KeyError, ValueError, TypeError, EOFError, MemoryError) as error:
        raise _BadRequestError(f"The server's request was refused: {error!r:.300}") from error
    return request, arrays


def _answer(
    spec: SiteSpec, cache: Path, device: str, request: protocol.Request, arrays: ArrayRecord
) -> RecordDict:
    from fedsim.backbone.device import memory_errors
    from sites.client.site import Site

    with memory_errors():
        respond = getattr(Site(spec, cache, device, request), type(request).__name__.lower())
        header, tensors = respond(request, arrays.to_torch_state_dict())
    return _pack("header", header, ArrayRecord(tensors))


def _pack(name: str, header: protocol.Header, arrays: ArrayRecord) -> RecordDict:
    text = header.model_dump_json()
    checked_size(text, arrays.count_bytes())
    return RecordDict({name: ConfigRecord({"json": text}), "tensors": arrays})


def _failure(site: str, error: Exception) -> RecordDict:
    count = len(error.problems) if isinstance(error, DataError) else 1
    code = next((code for kind, code in _CODES.items() if isinstance(error, kind)), "internal")
    failure = protocol.Failure.model_validate({"site": site, "code": code, "count": count})
    return _pack("failure", failure, ArrayRecord())


def _record(kit: Kit, request: protocol.Request | None, content: RecordDict) -> None:
    """Enter in the ledger the very bytes that are about to leave."""
    ((name, record),) = content.config_records.items()
    text, arrays = str(record["json"]), content.array_records["tensors"]
    digest = hashlib.sha256(text.encode())
    for tensor in sorted(arrays):
        digest.update(arrays[tensor].data)
    entry = ledger.Entry(
        time=datetime.now(UTC),
        server=kit.server,
        kind=request.kind if request and name == "header" else "failure",
        run=request.run if request else None,
        stage=getattr(request, "stage", None),
        round=getattr(request, "round", None),
        header=json.loads(text),
        tensors={
            tensor: ledger.SentTensor(
                shape=[*array.shape], dtype=array.dtype, bytes=len(array.data)
            )
            for tensor, array in arrays.items()
        },
        bytes=checked_size(text, arrays.count_bytes()),
        sha256=digest.hexdigest(),
    )
    ledger.append(kit.folder, entry)
    _log.info("Sending %s: %d bytes.", entry.kind, entry.bytes)


app = _client_app(partial(_deployed, _work))
