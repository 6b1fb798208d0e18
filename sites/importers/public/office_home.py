"""Office-Home: everyday objects in four styles of picture."""

import re

from sites.importers.download import PICTURES, Download, folder_and_stem
from sites.importers.plan import DK_DDIL, Entry, Plan, convention

_PAPER = {"Art": 2_427, "Clipart": 4_365, "Product": 4_439, "Real-World": 4_357}
_DOMAINS = {site.lower().replace("-", ""): site for site in _PAPER}


def read(download: Download) -> Plan:
    plan = Plan("Office-Home", convention("the styles are as the DK-DDIL paper lists them"))
    plan.expect(DK_DDIL, _PAPER)
    seen = set()
    for file in download.files:
        site = _DOMAINS.get(re.sub(r"[ _-]", "", file.parent.parent.name.lower()))
        name = folder_and_stem(file)
        if site and file.suffix.lower() in PICTURES and (site, name) not in seen:
            seen.add((site, name))
            plan.add(site, Entry(file, file.parent.name.replace("_", " "), ""))
    if not seen:
        raise download.lacks("Art, Clipart, Product or Real World, with images in class folders")
    return plan
