"""Give a deployed site's ClientApp a message directly."""

import json
import tomllib

import tomli_w
from flwr.app import ArrayRecord, ConfigRecord, Context, Message, RecordDict
from flwr.supercore.task_identity import TaskIdentity

from fedsim import protocol
from fedsim.settings.files import flatten
from fedsim.settings.sections import ADDED_SETTINGS, Settings
from sites.client import app


def configure(kit, change):
    table = tomllib.loads((kit / "site.toml").read_text(encoding="utf-8"))
    change(table)
    (kit / "site.toml").write_text(tomli_w.dumps(table), encoding="utf-8")


def ask(kit, header, arrays=None, kind="query.describe", answer=app.app):
    TaskIdentity.run_id = TaskIdentity.node_id = TaskIdentity.task_id = 1
    records = {"header": ConfigRecord({"json": header}), "tensors": ArrayRecord(arrays or {})}
    context = Context(1, 2, {"kit": str(kit), "device": "cpu"}, RecordDict(), {})
    return answer(Message(RecordDict(records), 2, kind), context)


def describe(settings):
    """Settings that are left out have their fields' defaults, and not those of old records."""
    today = flatten(Settings().model_dump(mode="json"))
    record = {key: today[key] for key in ADDED_SETTINGS if key in today} | settings
    return protocol.Describe(run="one", settings=record, data={}).model_dump_json()


def said(reply):
    (record,) = reply.content.config_records.values()
    return json.loads(record["json"])
