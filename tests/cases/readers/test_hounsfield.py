"""Which images count as a CT in HU: drawn phantoms, and real scans with their values changed."""

import numpy as np
import pytest
import SimpleITK as sitk

from beamzero.cases.readers.hounsfield import check_hounsfield
from beamzero.errors import InputError

X, Y, _ = np.meshgrid(np.linspace(-250, 250, 96), np.linspace(-250, 250, 96), np.arange(4), indexing="ij")
PHANTOM = np.where(np.hypot(X, Y) < 100, 0.0, -1000.0)


def pad_image(image, value):
    x, y = (np.linspace(-1, 1, count) for count in image.shape[:2])
    return np.where((np.hypot(x[:, None], y) > 1)[..., None], value, image)


@pytest.fixture(scope="module", params=["phantom", "lung", "oesophagus"])
def hu(request):
    if request.param == "phantom":
        return PHANTOM
    path = request.getfixturevalue("data") / "thorax" / request.param / "ct.nii.gz"
    return np.maximum(sitk.GetArrayFromImage(sitk.ReadImage(path)).T, -1024.0)


def crop_centre(hu):
    return hu[tuple(slice(count // 2 - 10, count // 2 + 10) for count in hu.shape[:2])]


@pytest.mark.parametrize(
    "change",
    [
        lambda hu: hu,
        lambda hu: pad_image(hu, -2000),
        lambda hu: pad_image(hu, -3024),
        lambda hu: pad_image(hu, np.nan),
        lambda hu: np.where(hu < -500, -3024, hu),
        lambda hu: np.where(hu > 400, 30000, hu),
        lambda hu: np.clip(hu, -1000, 400),
        crop_centre,
        lambda hu: np.maximum(crop_centre(hu), -120),
    ],
)
def test_a_ct_passes_however_it_is_padded_or_cropped(hu, change):
    assert check_hounsfield("the CT", change(hu)) is None


@pytest.mark.parametrize("insert_hu", [-750, 300, 990, 3071])
def test_a_phantom_with_an_insert_passes(insert_hu):
    assert check_hounsfield("the CT", np.where(np.hypot(X - 30, Y) < 40, insert_hu, PHANTOM)) is None


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda hu: hu + 1024, "stored values"),
        (lambda hu: pad_image(hu + 1024, -2000), "stored values"),
        (lambda hu: pad_image(hu + 1000, -1024), "stored values"),
        (lambda hu: pad_image(hu + 1024, 63536), "stored values"),
        (lambda hu: hu + 32768, "tissue is at about 3"),
        (lambda hu: (hu + 1024) / 4096, "normalised"),
        (lambda hu: (hu - hu.mean()) / hu.std(), "normalised"),
        (lambda hu: np.clip((hu + 1000) / 8, 0, 255).astype(np.uint8), "scaled for display"),
        (lambda hu: np.clip(hu, -160, 240), "display window"),
        (lambda hu: np.abs((hu > -500) * 400 + np.random.default_rng(0).normal(0, 20, hu.shape)), "like an MR"),
        (lambda hu: 0 * hu - 1000, "nothing in it"),
    ],
)
def test_other_images_are_refused_by_cause(hu, change, cause):
    with pytest.raises(InputError, match=f"the CT is not in HU: .*{cause}"):
        check_hounsfield("the CT", change(hu))
