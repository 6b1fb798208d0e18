"""A deployed site's answer to a message, against a ClientApp that only imports torch.

Flower starts a new process for such an app. Transport is the same for both, and is left out.
"""

from collections.abc import Iterator
from functools import partial

import tomli_w
from flwr.app import ArrayRecord, ConfigRecord, Context, Message, RecordDict
from flwr.supercore.task_identity import TaskIdentity
from hospitals import write_federation
from pairs import Bench, Row, interleaved, python, ratios

import fedsim
from fedsim import protocol
from fedsim.settings.files import read_toml
from server.reporting.export import export_of
from server.store.workspace import Workspace
from sites.node.worker import Workers


def rows(bench: Bench) -> Iterator[Row]:
    workspace, cache = bench.folder / "runs", bench.folder / "cache"
    data, server = write_federation(bench.folder / "data", 7), bench.folder / "server"
    settings = {"train.epochs": 1, "backbone.name": bench.backbone}
    report = fedsim.simulate(
        data, settings=settings, workspace=workspace, cache=cache, device=bench.device
    )
    python(
        *("-m", "fedsim", "deploy", "init", server, "--data", data, "--address", "127.0.0.1:9092"),
        *("--set", f"backbone.name={bench.backbone}"),
    )
    file = server / "kits" / "site-0" / "site.toml"
    exact = {"privacy": {"epsilon": "none", "exact_counts": True}}  # As the simulation was.
    file.write_text(tomli_w.dumps(read_toml(file) | exact), encoding="utf-8")
    model = export_of(Workspace(workspace)).model
    request = protocol.Evaluate(
        run="bench", settings=report["settings"], data={}, stage=7, scope=model.scope
    )
    header = ConfigRecord({"json": request.model_dump_json()})
    content = RecordDict({"header": header, "tensors": ArrayRecord(model.tensors)})
    node = {"kit": server / "kits" / "site-0", "data": data / "site-0", "cache": cache}
    config = {key: str(path) for key, path in node.items()} | {"device": bench.device}
    context = Context(1, 2, {**config}, RecordDict(), {})
    TaskIdentity.run_id = TaskIdentity.node_id = TaskIdentity.task_id = 1
    workers = Workers()

    def answer() -> None:
        reply = workers.answer(Message(content, 2, request.kind), context, lambda: True)
        if reply is None or "header" not in reply.content:
            raise RuntimeError("The site did not answer.")

    bare = partial(python, "-c", "import flwr.clientapp, torch")
    seconds = interleaved({"ours": answer, "bare": bare})
    measure = "A deployed site's evaluation: time over that of a ClientApp that imports torch"
    yield Row(measure, ratios(seconds["ours"], seconds["bare"]), at_most=1.5)
