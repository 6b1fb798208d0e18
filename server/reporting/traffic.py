"""The replies of each site that a run has on record, in bytes by kind."""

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
    said = site.model_dump_json(exclude_unset=True)
    sent = Counter({"description and case counts": len(said.encode())})
    rounds = Counter[int]()
    for row in run.rounds:
        if row.site == site.site:
            rounds[row.stage] += row.reply_bytes
    if site.software.clip:
        width = 2 * site.software.shape.width + site.software.clip.width
        sent["statistics for zero-shot use"] = 4 * width * (width + 1) * len(rounds)
    for stage in run.stages:
        tensors = stage.training["tensor_bytes"].get(site.site, {})
        for name, size in tensors.items():
            sent[_KINDS.get(name, name)] += size
        sent["losses and packaging"] += rounds.pop(stage.number, 0) - sum(tensors.values())
        sent["validation sums"] += stage.calibration["reply_bytes"].get(site.site, 0)
    # Only a finished stage records which tensors its rounds held.
    sent["training in an unfinished turn"] = rounds.total()
    sent["test counts"] += sum(row.reply_bytes for row in run.metrics if row.site == site.site)
    return dict(+sent)
