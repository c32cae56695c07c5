"""One NIfTI or NRRD file: an image, a mask, or a 3D Slicer segmentation with its named segments."""

from __future__ import annotations

import gzip
import os
import re
from dataclasses import dataclass
from itertools import takewhile
from pathlib import Path

import numpy as np
import SimpleITK as sitk

from beamzero.cases.geometry import resample
from beamzero.cases.readers.orientation import Orientation
from beamzero.cases.readers.parsing import wrap_parse_errors
from beamzero.errors import InputError

EXPECTED = "a NIfTI or NRRD image"
NRRD_SUFFIXES = (".nrrd", ".nhdr")
NRRD_SPACING = re.compile(rb"(?i)(space ?directions|spacings):(?!=).*\d")


@dataclass(frozen=True)
class Segment:
    """The voxels of one layer that hold one value. Segments that overlap are stored in different layers."""

    name: str
    layer: int
    label: int


def _check_nifti_length(path: Path, header: sitk.ImageFileReader) -> None:
    """Raise an InputError if `path` is truncated, which ITK would silently pad with zeros."""
    voxel_bytes = int(header.GetMetaData("bitpix")) // 8
    expected_length = float(header.GetMetaData("vox_offset")) + np.prod(header.GetSize()) * voxel_bytes
    with path.open("rb") as file:
        length = file.seek(0, os.SEEK_END)
        if path.suffix.lower() == ".gz":
            file.seek(-4, os.SEEK_END)
            length = int.from_bytes(file.read(), "little")  # a whole gzip file ends with its unpacked length
            if length != expected_length:
                with gzip.open(path) as unpacked:
                    length = unpacked.seek(0, os.SEEK_END)
    if length < expected_length:
        raise InputError(f"{path} was cut short; export it again")


def _check_nrrd_spacing(path: Path) -> None:
    """Raise an InputError if the header of `path` omits a voxel size, for which ITK would assume 1 mm."""
    with path.open("rb") as file:
        stated = [line for line in takewhile(bytes.strip, file) if NRRD_SPACING.match(line)]
    if not any(len(re.findall(rb"\([^)]*\d[^)]*\)|[\d.]\S*", line)) >= 3 for line in stated):
        raise InputError(f"{path} does not state its voxel spacing; add 'space directions' to its header")


def _parse_segments(header: sitk.ImageFileReader) -> list[Segment]:
    keys = {key: header.GetMetaData(key) for key in header.GetMetaDataKeys()}
    numbers = sorted(int(match[1]) for key in keys if (match := re.fullmatch(r"Segment(\d+)_Name", key)))
    resample.check_structure_count(len(numbers))
    segments = []
    for number in numbers:
        label = keys.get(f"Segment{number}_LabelValue")
        layer = keys.get(f"Segment{number}_Layer", 0 if label else number)  # older files give each its own
        segments.append(Segment(keys[f"Segment{number}_Name"].strip(), int(layer), int(label or 1)))
    return segments


class VolumeFile:
    """The header is read and checked at once, the voxels on request. SimpleITK gives positions in LPS."""

    def __init__(self, path: Path) -> None:
        self.path, self._reader = path, sitk.ImageFileReader()
        with wrap_parse_errors(path, EXPECTED):
            reader = self._reader
            reader.SetFileName(str(path))
            reader.ReadImageInformation()
            self.segments = _parse_segments(reader)
            shape, axes = reader.GetSize(), reader.GetDimension()
            layers = reader.GetNumberOfComponents() * int(np.prod(shape[3:]))
            if axes < 3 or (layers > 1 and not self.segments):
                raise InputError(f"{path} is not one 3D image; save the CT and each mask as a file of its own")
            resample.check_size(str(path), (*shape[:3], layers) if layers > 1 else shape)
            if path.suffix.lower() in NRRD_SUFFIXES:
                _check_nrrd_spacing(path)
            else:
                _check_nifti_length(path, reader)
            steps_mm = (np.reshape(reader.GetDirection(), (axes, axes)) * reader.GetSpacing()).T[:3, :3]
            self._orientation = Orientation.from_steps(str(path), shape[:3], reader.GetOrigin()[:3], steps_mm)
        self.edges = self._orientation.edges
        if missing := [segment.name for segment in self.segments if not 0 <= segment.layer < layers]:
            raise InputError(f"{path} lacks the layer that holds {missing[0]}; save it again from 3D Slicer")

    def read_layers(self) -> list[np.ndarray]:
        """Read each layer as [x, y, z]. Only a segmentation has more than one."""
        with wrap_parse_errors(self.path, EXPECTED):
            stored = sitk.GetArrayFromImage(self._reader.Execute()).T
        if self._reader.GetNumberOfComponents() > 1:
            stored = np.moveaxis(stored, 0, -1)
        stored = stored.reshape(*stored.shape[:3], -1)
        return [self._orientation.convert_to_lps(layer) for layer in np.moveaxis(stored, 3, 0)]

    def read_values(self) -> np.ndarray:
        return self.read_layers()[0]
