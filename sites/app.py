"""The Flower ClientApp: one site. It keeps nothing in memory between messages.

Its node config holds `site` (a `SiteSpec` as JSON), `cache` and `device`.
"""

import logging
from collections.abc import Callable
from pathlib import Path

from flwr.app import ArrayRecord, ConfigRecord, Context, Message, RecordDict
from flwr.clientapp import ClientApp

from fedsim import protocol
from fedsim.errors import InputError
from fedsim.tensors import Tensors
from sites.errors import DataChangedError, DataError, StateLostError
from sites.federation import SiteSpec
from sites.site import Site

ErrorLog = Callable[[str, Exception], None]

_HANDLERS: dict[type[protocol.Request], str] = {
    protocol.Describe: "describe",
    protocol.Align: "align",
    protocol.Train: "train",
    protocol.Calibrate: "calibrate",
    protocol.Evaluate: "evaluate",
}


def _log_error(site: str, error: Exception) -> None:
    logging.getLogger("sites").error("%s: %s", site, error, exc_info=error)


def create_app(log_error: ErrorLog = _log_error) -> ClientApp:
    """`log_error` gets the site's name and each error in full, which the server never does."""
    client = ClientApp()
    for request_type in _HANDLERS:
        category, action = request_type.kind.split(".")
        getattr(client, category)(action)(_handler(request_type, log_error))
    return client


def _handler(
    request_type: type[protocol.Request], log_error: ErrorLog
) -> Callable[[Message, Context], Message]:
    def handle(message: Message, context: Context) -> Message:
        node = context.node_config
        spec = SiteSpec.model_validate_json(str(node["site"]))
        tensors: Tensors = {}
        try:
            request = request_type.model_validate_json(str(message.content["header"]["json"]))
            received = message.content.array_records["tensors"].to_torch_state_dict()
            site = Site(spec, Path(str(node["cache"])), str(node["device"]), request)
            header, tensors = getattr(site, _HANDLERS[request_type])(request, received)
        except Exception as error:  # Flower would send the error's text, file names and all.
            log_error(spec.name, error)
            header = _failure(spec.name, error)
        name = "failure" if isinstance(header, protocol.Failure) else "header"
        content = RecordDict(
            {
                name: ConfigRecord({"json": header.model_dump_json()}),
                "tensors": ArrayRecord(tensors),
            }
        )
        return Message(content, reply_to=message)

    return handle


def _failure(site: str, error: Exception) -> protocol.Failure:
    match error:
        case DataError():
            return protocol.Failure(site=site, code="bad_input", count=len(error.problems))
        case DataChangedError():
            return protocol.Failure(site=site, code="data_changed")
        case InputError():
            return protocol.Failure(site=site, code="bad_input")
        case StateLostError():
            return protocol.Failure(site=site, code="state_lost")
        case FloatingPointError():
            return protocol.Failure(site=site, code="diverged")
    return protocol.Failure(site=site, code="internal")


app = create_app()
