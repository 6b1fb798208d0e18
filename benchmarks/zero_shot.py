"""Zero-shot accuracy on a federation's test images: through fedsim's map, and by CLIP itself.

python benchmarks/zero_shot.py FEDERATION... [--cache DIR] [--precision bfloat16]

The prompts below were written before any image was scored. The map is solved from training images
without their labels, and is the same for every method, so the cheapest one runs.
"""

import argparse
import tempfile
from pathlib import Path

import torch
from torch import Tensor

import fedsim
from fedsim.backbone import Clip
from fedsim.metrics.intervals import exact, mean_of
from server.reporting.export import write_export
from server.store import Workspace
from sites.cache.folder import cache_folder
from sites.catalogue.federation import read_federation
from sites.features.dataset import Dataset
from sites.features.frozen import FeatureCache
from sites.gate import kept_by
from sites.inference.predict.rows import Prompts
from sites.inference.trained import TrainedModel

CLIP = "hf-hub:timm/vit_base_patch32_clip_224.openai"
GROCERIES = {
    "apple": "apples",
    "banana": "bananas",
    "juice": "a carton of juice",
    "melon": "melons",
    "milk": "a carton of milk",
    "pepper": "bell peppers",
    "tomato": "tomatoes",
    "yoghurt": "a carton of yoghurt",
}
BREAST = {"benign": "a benign mass", "malignant": "a malignant mass", "normal": "normal tissue"}
SKIN = {
    "akiec": "an actinic keratosis",
    "bcc": "a basal cell carcinoma",
    "bkl": "a benign keratosis",
    "df": "a dermatofibroma",
    "mel": "a melanoma",
    "nv": "a melanocytic nevus",
    "sccka": "a squamous cell carcinoma",
    "vasc": "a vascular lesion",
}
PROMPTS = {
    **{label: f"a photo of {words}" for label, words in GROCERIES.items()},
    **{label: f"a breast ultrasound image of {words}" for label, words in BREAST.items()},
    **{label: f"a dermoscopy image of {words}" for label, words in SKIN.items()},
}


def balanced(answers: Tensor, labels: Tensor) -> str:
    """Over all sites' images. The interval takes each image for a patient of its own."""
    hits = ((answers == labels)[labels == label] for label in labels.unique())
    value, interval = mean_of([exact(float(own.sum()), len(own)) for own in hits])
    assert value is not None
    assert interval is not None
    right = int((answers == labels).sum())
    return f"{100 * value:.1f} ({100 * interval[0]:.0f} to {100 * interval[1]:.0f}), {right} right"


@torch.no_grad()
def measure(folder: Path, cache: Path, precision: str, scratch: Path) -> list[object]:
    given = {"zero_shot.model": CLIP, "backbone.precision": precision, "evaluation.every": 100}
    given |= {"method": "simplecil", "schedule": "listed"}
    fedsim.simulate(folder, preset="quick", settings=given, workspace=scratch, cache=cache)
    workspace = Workspace(scratch)
    write_export(workspace, None, scratch / "model")
    model = TrainedModel.open(scratch / "model", None, "auto")
    settings, run = model.settings, workspace.find(None)
    sites = [own for s in read_federation(folder).sites if (own := kept_by(run, s, cache))]
    classes = sorted({case.label for site in sites for case in site.manifest.cases})
    texts = [PROMPTS[label] for label in classes]
    prompts, clip = Prompts(model, texts), Clip(settings.zero_shot, model.backbone.device)
    embeddings, mapped, own_answers, labels = clip.embed_texts(texts).cpu(), [], [], []
    for spec, manifest, _ in sites:
        features = FeatureCache(cache / "features", spec.path, model.backbone, settings)
        data, test = Dataset(spec.path, manifest, features, settings), manifest.select("test")
        for frozen, truth in data.cases(test, classes).batches(64):
            mapped.append(torch.tensor(prompts.probabilities(frozen.final.cpu().numpy())).argmax(1))
            labels.append(truth.cpu())
        own_answers.append((data.clip_embeddings(test, clip) @ embeddings.T).argmax(1))
    ours, theirs, truth = map(torch.cat, (mapped, own_answers, labels))
    chance, agree = 100 / len(truth.unique()), 100 * float((ours == theirs).float().mean())
    scores = balanced(ours, truth), balanced(theirs, truth)
    return [folder.name, len(truth), *scores, f"{chance:.1f}", f"{agree:.0f}"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, nargs="+")
    parser.add_argument("--cache", type=Path)
    parser.add_argument("--precision", default="auto")
    arguments = parser.parse_args()
    print("data", "test images", "fedsim", "CLIP", "chance", "same answer", sep="\t")
    for folder in arguments.data:
        with tempfile.TemporaryDirectory() as scratch:
            cache = cache_folder(arguments.cache)
            print(*measure(folder, cache, arguments.precision, Path(scratch)), sep="\t", flush=True)


if __name__ == "__main__":
    main()
