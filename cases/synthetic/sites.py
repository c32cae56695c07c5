"""The sites for which patients are generated."""

import zlib
from collections.abc import Callable

import numpy as np

from beamzero.cases.case import Case
from beamzero.cases.synthetic import head, pelvis, trunk
from beamzero.cases.synthetic.phantom import Phantom

# Each key is the name of a shipped protocol, or of that protocol's site.
GENERATORS: dict[str, Callable[[np.random.Generator], Phantom]] = {
    "brain": head.generate_brain,
    "head_and_neck": head.generate_head_and_neck,
    "lung": trunk.generate_lung,
    "lung_sbrt": trunk.generate_lung_sbrt,
    "oesophagus": trunk.generate_oesophagus,
    "breast": trunk.generate_breast,
    "liver": trunk.generate_liver,
    "prostate": pelvis.generate_prostate,
    "gynaecological": pelvis.generate_gynaecological,
}


def generate_site_case(site: str, seed: int) -> Case:
    """Return the patient of `site`, a key of `GENERATORS`, for `seed`. Sites have independent random streams."""
    rng = np.random.default_rng([zlib.crc32(site.encode()), seed])
    return GENERATORS[site](rng).build_case(f"synthetic_{site}_{seed}")
