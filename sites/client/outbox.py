"""The one way out of a site. Nothing else there builds a message."""

import hashlib
import json
import logging
from datetime import UTC, datetime

from flwr.app import ArrayRecord, ConfigRecord, Error, Message, RecordDict

from fedsim import protocol
from fedsim.errors import InputError
from fedsim.protocol import checked_size
from fedsim.settings.files import flatten
from sites.client import ledger
from sites.client.kit import Host, Kit
from sites.client.releases import Failure, Reply, TestCounts

_log = logging.getLogger("sites")


class HeldBackError(InputError):
    """A reply is not what its release declares, as when a user's own method has a mistake."""


class NotFiniteError(HeldBackError, FloatingPointError):
    """To the server, it is a run that has diverged."""


def send(host: Host, reply: Reply, request: protocol.Request | None, asked: Message) -> Message:
    """The message that answers `asked`, checked, and at a deployed site entered in the ledger.

    Raises HeldBackError before anything is entered. `request` is None if it could not be read.
    """
    try:
        answered = _answered(reply, request)
        _check_covered(host, reply, request)
        text, arrays = _packed(reply)
        size = checked_size(text, arrays.count_bytes())
    except ValueError as error:
        tensors = (each for each in reply.tensors.values() if hasattr(each, "isfinite"))
        finite = all(tensor.isfinite().all() for tensor in tensors)
        raise (HeldBackError if finite else NotFiniteError)(
            f"The reply of site '{host.site.name}' was held back: {error}. Nothing of it has left."
        ) from error
    record = ConfigRecord({"json": text})
    if isinstance(host, Kit):
        try:
            _record(host, answered, request, text, arrays, size, _spent(host, reply))
            if request:
                record["ledger"] = ledger.statement(host.folder, request.run).model_dump_json()
        except OSError as error:
            _log.error("%s", error)
            return silence(asked)
    name = "failure" if isinstance(reply.release, Failure) else "header"
    content = RecordDict({name: record, "tensors": arrays})
    return Message(content, reply_to=asked)


def silence(asked: Message) -> Message:
    """Without its kit or its ledger, a site says nothing at all."""
    return Message(Error(0), reply_to=asked)


def _answered(reply: Reply, request: protocol.Request | None) -> str:
    """The kind of request that it answers, or "failure"."""
    if isinstance(reply.release, Failure):
        return "failure"
    if not isinstance(request, reply.release.answers):
        raise ValueError(f"nobody asked for its {type(reply.release).__name__}")
    return request.kind


def _check_covered(host: Host, reply: Reply, request: protocol.Request | None) -> None:
    """Raises ValueError for what the site's policy, or the run's own epsilon, rules out."""
    release, receipt, policy = reply.release, reply.receipt, host.privacy
    if release.is_free or request is None:
        return
    if release.is_exact and not policy.exact_counts:
        raise ValueError("it holds exact counts, which this site does not allow")
    asked = flatten(request.settings)
    if policy.epsilon is None and asked.get("privacy.epsilon") is None:
        return
    if isinstance(release, TestCounts) and asked.get("privacy.exact_counts"):
        return
    paid = receipt and host.account().charge_for(receipt.origin, receipt.charge.step)
    if not (paid and paid.cost and paid.kind == request.kind):
        raise ValueError("no noise covers it, and the site's account shows no charge for it")


def _spent(kit: Kit, reply: Reply) -> ledger.Spent | None:
    if not (receipt := reply.receipt):
        return None
    return ledger.Spent(
        patients=receipt.charge.patients,
        cost=receipt.charge.cost,
        repeated=receipt.repeated,
        epsilon=kit.account().spent(receipt.origin),
        account=kit.privacy.account.as_posix(),
    )


def _packed(reply: Reply) -> tuple[str, ArrayRecord]:
    """Raises ValueError for all that its release does not declare."""
    release, header, tensors, _ = reply
    if type(header) is not (declared := release.header_type):
        raise ValueError(f"its header is {type(header).__name__} in place of {declared.__name__}")
    text = header.model_dump_json()
    declared.model_validate_json(text)  # A header that was copied with changes was never validated.
    if release.shapes or tensors:
        from fedsim.tensors import check_tensors  # It loads torch.

        check_tensors(tensors, dict(release.shapes), masked=protocol.WORDS in release.shapes)
    return text, ArrayRecord(tensors)


def _record(
    kit: Kit,
    kind: str,
    request: protocol.Request | None,
    text: str,
    arrays: ArrayRecord,
    size: int,
    spent: ledger.Spent | None,
) -> None:
    """Enter in the ledger the very bytes that are about to leave."""
    digest = hashlib.sha256(text.encode())
    for name in sorted(arrays):
        digest.update(arrays[name].data)
    entry = ledger.Entry(
        time=datetime.now(UTC),
        server=kit.server,
        kind=kind,
        run=request.run if request else None,
        stage=getattr(request, "stage", None),
        round=getattr(request, "round", None),
        header=json.loads(text),
        tensors={
            name: ledger.SentTensor(shape=[*array.shape], dtype=array.dtype, bytes=len(array.data))
            for name, array in arrays.items()
        },
        bytes=size,
        sha256=digest.hexdigest(),
        spent=spent,
    )
    ledger.append(kit.folder, entry)
    _log.info("Sending %s: %d bytes.", kind, size)
