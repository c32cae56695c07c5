"""A DICOM CT series: its geometry from the headers, and its pixels one slice at a time."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pydicom
from pydicom.pixels import pixel_array
from pydicom.uid import ImplicitVRLittleEndian, SecondaryCaptureImageStorage

from beamzero.cases.geometry import resample
from beamzero.cases.geometry.body import SKIN_HU
from beamzero.cases.geometry.structure import Grid
from beamzero.cases.readers.dicom.contours import SAME_PLANE_MM
from beamzero.cases.readers.dicom.headers import Header
from beamzero.cases.readers.hounsfield import PADDING_HU, resample_checked_ct
from beamzero.cases.readers.orientation import Orientation
from beamzero.cases.readers.parsing import wrap_parse_errors
from beamzero.errors import InputError

MAX_GAP_MM = 25.0
MAX_SHIFT_MM = 0.5
AXIAL_COSINE = 0.9  # a slice that is tilted less is meant to be axial, even if it is too oblique to use


@dataclass(frozen=True)
class Series:
    """CT slices in ascending z. Only positions are used, as SliceThickness and InstanceNumber are often wrong."""

    paths: list[Path]
    slices_mm: np.ndarray
    in_plane: Orientation
    is_rescaled: bool  # whether its files say how to get HU from their values
    ignored_image_count: int  # images of the series that are not axial slices of the scan

    @property
    def edges(self) -> resample.Edges:
        return (*self.in_plane.edges, resample.compute_cell_edges(self.slices_mm))

    def build_notes(self) -> list[str]:
        notes, gaps_mm = [], np.diff(self.slices_mm)
        if self.ignored_image_count:
            notes.append(
                f"{self.ignored_image_count} image(s) in the CT series, such as reformats, "
                "are no slices and are ignored."
            )
        if np.ptp(gaps_mm) > SAME_PLANE_MM:
            notes.append(
                f"The CT slices are {gaps_mm.min():.3g} to {gaps_mm.max():.3g} mm apart: "
                "each is taken to reach half way to the next."
            )
        return notes

    def read_hu(self, grid: Grid) -> np.ndarray:
        """Return the CT averaged onto `grid`. Raise an InputError unless its values are in HU."""
        middle = next(self._iter_planes(self.paths[len(self.paths) // 2 :]))
        if np.mean((middle > PADDING_HU) & (middle < SKIN_HU)) > 0.99:  # true air, and too little tissue to judge
            return resample.average_ct(self._iter_planes(self.paths), self.edges, grid)
        label = "the CT" if self.is_rescaled else "the CT, which has no rescale tags,"
        return resample_checked_ct(label, self._iter_planes(self.paths), self.edges, grid)

    def _iter_planes(self, paths: list[Path]) -> Iterator[np.ndarray]:
        """Yield the slice [x, y] in each of `paths`, in HU."""
        for path in paths:
            with wrap_parse_errors(path, "a CT slice"):
                hu = self.in_plane.convert_to_lps(_read_pixels_hu(path).T)
            yield hu


def _read_pixels_hu(path: Path) -> np.ndarray:
    dataset = pydicom.dcmread(path, force=True)
    if dataset.file_meta.setdefault("TransferSyntaxUID", ImplicitVRLittleEndian).value.is_compressed:
        import SimpleITK as sitk  # it has the JPEG decoders that pydicom leaves to plug-ins

        return sitk.GetArrayFromImage(sitk.ReadImage(str(path), imageIO="GDCMImageIO"))[0]
    slope, intercept = dataset.get("RescaleSlope") or 1, dataset.get("RescaleIntercept") or 0
    return pixel_array(dataset) * np.float32(slope) + np.float32(intercept)


def _parse_geometry(header: Header) -> tuple[tuple[int, int], np.ndarray, np.ndarray]:
    """Return the column and row counts, the first pixel's position, and the column and row steps [2, 3] of `header`."""
    with wrap_parse_errors(header.path, "a CT slice"):
        tags = header.tags
        if int(tags.get("NumberOfFrames") or 1) > 1:
            raise InputError(f"{header.path} is a multi-frame CT; export it with one file for each slice")
        row_gap_mm, column_gap_mm = map(float, tags.PixelSpacing)
        directions = np.array(tags.ImageOrientationPatient, dtype=float).reshape(2, 3)
        position_mm = np.array(tags.ImagePositionPatient, dtype=float).reshape(3)
        return (int(tags.Columns), int(tags.Rows)), position_mm, directions * [[column_gap_mm], [row_gap_mm]]


def is_axial(header: Header) -> bool:
    try:
        with wrap_parse_errors(header.path, "a CT slice"):
            ax, ay, _, bx, by, _ = map(float, header.tags.ImageOrientationPatient)
    except InputError:
        return False
    return abs(ax * by - ay * bx) > AXIAL_COSINE


def _is_derived(header: Header) -> bool:
    image_type = header.tags.get("ImageType") or ()
    is_capture = header.tags.get("SOPClassUID") == SecondaryCaptureImageStorage
    return is_capture or "DERIVED" in image_type or "SECONDARY" in image_type


def _drop_non_slices(headers: list[Header]) -> list[Header]:
    """Return `headers` without non-axial images and derived images that do not fit the slices' grid."""
    axial = list(filter(is_axial, headers))
    if not axial:
        return headers
    # One without an orientation that is not marked as derived is a damaged slice, which must be reported.
    damaged = [h for h in headers if "ImageOrientationPatient" not in h.tags and not _is_derived(h)]
    originals: list[Header] = []
    derived: list[Header] = []
    for header in axial:
        (derived if _is_derived(header) else originals).append(header)
    if not derived:
        return originals + damaged

    def get_pixel_grid(header: Header) -> tuple[float, ...]:
        shape, position_mm, steps_mm = _parse_geometry(header)
        return *shape, *position_mm[:2].round(), *steps_mm.round(2).flat

    def get_z_mm(header: Header) -> float:
        return round(_parse_geometry(header)[1][2], 1)

    def is_even(slices: list[Header]) -> bool:
        return len(slices) > 2 and np.ptp(np.diff(sorted(map(get_z_mm, slices)))) < 2 * SAME_PLANE_MM

    common_grid, occupied_mm = Counter(map(get_pixel_grid, axial)).most_common(1)[0][0], set(map(get_z_mm, originals))
    fitting = [
        header for header in derived if get_pixel_grid(header) == common_grid and get_z_mm(header) not in occupied_mm
    ]
    if len(fitting) < len(originals) and is_even(originals) and not is_even(originals + fitting):
        return originals + damaged
    return originals + fitting + damaged


def sort_series(images: list[Header]) -> Series:
    """Validate the geometry of `images` and return them as a series sorted by z."""
    headers = _drop_non_slices(images)
    shapes, positions, steps = zip(*map(_parse_geometry, headers), strict=True)
    resample.check_size("the CT", (*shapes[0], len(headers)))
    in_plane = Orientation.from_steps("the CT", shapes[0], positions[0], steps[0])
    if len(headers) < 2:
        raise InputError(f"the CT has only one slice, {headers[0].path.name}")
    layouts = np.c_[shapes, np.reshape(steps, (-1, 6))]
    if np.ptp(layouts, axis=0).max() > 1e-3:
        outlier = headers[np.abs(layouts - np.median(layouts, axis=0)).max(axis=1).argmax()]
        raise InputError(
            f"the CT slice {outlier.path.name} differs from the others in size, pixel spacing or orientation; "
            "remove it if it is no part of the scan, or else export the scan on one grid"
        )
    unscaled = [header for header in headers if header.tags.get("RescaleIntercept") is None]
    if 0 < len(unscaled) < len(headers):
        raise InputError(
            f"the CT slice {unscaled[0].path.name} has no rescale tags, so it is not in HU; export it again"
        )
    if not np.ptp(positions, axis=0)[:2].max() <= MAX_SHIFT_MM:
        raise InputError("the CT is oblique: its slices are shifted sideways, as by a tilted gantry")
    order = np.argsort([position[2] for position in positions])
    paths, slices_mm = [headers[i].path for i in order], np.array(positions)[order, 2]
    gaps_mm = np.diff(slices_mm)
    if not gaps_mm.min() > 0.01:
        one, other = paths[gaps_mm.argmin() :][:2]
        raise InputError(f"the CT slices {one.name} and {other.name} are at one position; keep one phase only")
    if gaps_mm.max() > MAX_GAP_MM:
        low_mm, high_mm = slices_mm[gaps_mm.argmax() :][:2]
        raise InputError(f"CT slices are missing between z = {low_mm:g} and {high_mm:g} mm")
    return Series(paths, slices_mm, in_plane, not unscaled, len(images) - len(headers))
