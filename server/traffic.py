"""What each site sent in the stages that are complete, in bytes by kind."""

from collections import Counter

from fedsim.protocol import Description
from server.store.tables import Run

# By the first part of a tensor's name.
_KINDS = {
    "adapter": "adapter weights",
    "adapted": "adapter weights",
    "readout": "output layer weights",
    "decoder": "mask decoder weights",
    "gradient": "summed gradients",
    "prototypes": "class averages",
    "router": "statistics for the router",
    "head": "statistics for the shared classifier",
    "adapted_head": "statistics for the shared classifier",
}


def bytes_sent(run: Run, site: Description) -> dict[str, int]:
    sent = Counter({"description and case counts": len(site.model_dump_json().encode())})
    for stage in run.stages:
        tensors = stage.training["tensor_bytes"].get(site.site, {})
        for name, size in tensors.items():
            sent[_KINDS.get(name, name)] += size
        rounds = (row for row in run.rounds if (row.stage, row.site) == (stage.number, site.site))
        sent["losses and packaging"] += sum(r.reply_bytes for r in rounds) - sum(tensors.values())
        sent["validation sums"] += stage.calibration["reply_bytes"].get(site.site, 0)
        if tensors and site.software.clip:
            width = 2 * site.software.shape.width + site.software.clip.width
            sent["statistics for zero-shot use"] += 4 * width * (width + 1)
    sent["test counts"] += sum(row.reply_bytes for row in run.metrics if row.site == site.site)
    return dict(+sent)
