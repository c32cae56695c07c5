"""NIfTI and NRRD: a directory with a CT, and with one mask file for each structure or a 3D Slicer segmentation."""

from __future__ import annotations

import re
from pathlib import Path

import numpy as np

from beamzero.cases.case import Case
from beamzero.cases.geometry import resample
from beamzero.cases.geometry.structure import Grid
from beamzero.cases.protocols.names import get_name_role
from beamzero.cases.readers.assemble import append_notes, assemble_case, crop_if_resampled, deduplicate_names
from beamzero.cases.readers.hounsfield import resample_checked_ct
from beamzero.cases.readers.layout import get_volume_stem, is_named_ct, is_volume, iter_input_files
from beamzero.cases.readers.volume_file import VolumeFile
from beamzero.errors import InputError

MASK_AFFIX = re.compile(r"(?i)^(mask|struct|structure|seg|roi)[_-]|[_.-](mask|seg|label)$")
DOSE_NAME = re.compile(r"(?i)(^|[^a-z])(rt)?dose($|[^a-z])")
OTHER_SCAN_NAME = re.compile(r"(?i)(^|[^a-z])(mri?|t1|t2|flair|adc|pet|suv)($|[^a-z])")
UNNAMED_SEGMENT = re.compile(r"Segment_\d+")
BELOW_TISSUE_HU = -200


def _is_dose(path: Path) -> bool:
    """Return whether `path` is named as a dose. A target name such as PTV_high_dose denotes a mask."""
    return bool(DOSE_NAME.search(path.name)) and get_name_role(get_volume_stem(path)) != "target"


def _is_scan(values: np.ndarray) -> bool:
    """Return whether `values` has more distinct values than a label map can."""
    return values.max() > 1 and len(np.unique(values[::2, ::2, ::4])) > resample.MAX_STRUCTURES


def _find_ct(files: list[VolumeFile]) -> VolumeFile | None:
    """Return the one of `files` named as a CT, or else one with air, or else a scan that may be a CT in other units."""
    found = [file for file in files if is_named_ct(file.path)]
    if len(found) != 1:
        with_air, scans = [], []
        for file in found or [file for file in files if not file.segments]:
            values = file.read_values()
            if np.nanmin(values) < BELOW_TISSUE_HU:
                with_air.append(file)
            elif not OTHER_SCAN_NAME.search(get_volume_stem(file.path)) and _is_scan(values):
                scans.append(file)
        found = with_air or found or scans[:1]
    if len(found) > 1:
        listed = ", ".join(str(file.path) for file in found)
        raise InputError(f"there are {len(found)} CTs: {listed}; give one as the case")
    return found[0] if found else None


def _convert_to_mask(values: np.ndarray) -> np.ndarray | None:
    """Return `values` as a boolean mask if they lie in [0, 1] or are zero and one other value, or else None."""
    if values.dtype.kind == "f":
        values = np.nan_to_num(values)
    low, high = values.min(), values.max()
    if low >= 0 and high <= 1:
        return values.view(bool) if values.itemsize == 1 else values > 0.5
    mask = values == high
    return mask if low >= 0 and np.count_nonzero(mask) == np.count_nonzero(values) else None


def _read_structures(file: VolumeFile, name: str, grid: Grid) -> list[tuple[str, resample.RasterisedStructure]]:
    """Return the named structures of `file` on `grid`: its segments, one mask called `name`, or none."""
    layers = file.read_layers()
    # ITK copies a segmentation's keys into each mask that is cut from it.
    is_cut_out = len(layers) == 1 and get_name_role(name) and not file.path.name.lower().endswith(".seg.nrrd")
    if (not file.segments or is_cut_out) and (mask := _convert_to_mask(layers[0])) is not None:
        return [(name, resample.rasterise_mask(mask, file.edges, grid))]
    names = [segment.name for segment in file.segments]
    if len(names) == 1 and (
        UNNAMED_SEGMENT.fullmatch(names[0]) or (get_name_role(name) and not get_name_role(names[0]))
    ):
        names = [name]
    masks = (layers[segment.layer] == segment.label for segment in file.segments)
    return [
        (segment_name, resample.rasterise_mask(mask, file.edges, grid))
        for segment_name, mask in zip(names, masks, strict=True)
    ]


def read_volumes(path: Path, grid: Grid | None = None) -> Case:
    """Read the case at `path`: a directory, or the CT or a segmentation in it."""
    directory = path if path.is_dir() else path.parent
    paths = [file for file in iter_input_files(directory) if is_volume(file) and not _is_dose(file) and file != path]
    resample.check_structure_count(len(paths) - 1)
    files, ct = list(map(VolumeFile, paths)), VolumeFile(path) if path.is_file() else None
    if ct and ct.segments:  # of several segmentations, this is the one meant
        files, ct = [ct, *(file for file in files if not file.segments)], None
    ct = ct or _find_ct(files)
    files = [file for file in files if file is not ct]
    if not files:
        raise InputError(f"{directory} has no masks; add one NIfTI or NRRD file for each structure")

    # Masks are often cropped to what they hold, so without a CT the widest one sets the grid.
    edges = (ct or max(files, key=lambda file: np.prod([np.ptp(axis) for axis in file.edges]))).edges
    grid, hu = grid or resample.choose_dose_grid(edges), None
    if ct:
        values = ct.read_values()
        if ct.path == path and not is_named_ct(path) and _convert_to_mask(values) is not None:
            raise InputError(f"{path} is a mask; give the directory, or the CT in it")
        hu = resample_checked_ct(str(ct.path), np.moveaxis(values, 2, 0), edges, grid)
        del values  # so that only one image is in memory at a time
    found, ignored_count = [], 0
    for file in files:
        name = MASK_AFFIX.sub("", get_volume_stem(file.path).removeprefix(f"{directory.name}_"))
        found += (structures := _read_structures(file, name, grid))
        resample.check_structure_count(len(found))
        if not structures:
            ignored_count += 1
    ignored_note = f"{ignored_count} file(s) are not masks of one structure each, and so ignored."
    if not found:
        raise InputError(f"{directory} has no masks; split label maps into one file a structure. {ignored_note}")
    names = deduplicate_names([name for name, _ in found], list(range(1, len(found) + 1)))
    rasterised = dict(zip(names, (entry for _, entry in found), strict=True))
    notes = ["NIfTI and NRRD do not record the patient position: head first supine is assumed."]
    if ignored_count:
        notes.append(ignored_note)
    return crop_if_resampled(append_notes(assemble_case(directory.name, grid, rasterised, hu), notes), edges)
