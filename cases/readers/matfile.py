"""MATLAB files of version 5 to 7.3, read into one form, and the index lists and matrices they hold.

A struct becomes a dict, a struct array a list of dicts, a cell an object array, text a str, and a sparse
matrix a csc_array. Numeric arrays keep MATLAB's axis order.
"""

from __future__ import annotations

from collections.abc import Collection
from pathlib import Path
from typing import Any

import h5py
import numpy as np
from scipy import io, sparse

from beamzero.errors import InputError

MAX_V5_FILE_BYTES = 2 * 10**9
MAX_ARRAY_BYTES = 4 * 10**9


def _build_cell(items: list[Any], shape: tuple[int, ...]) -> np.ndarray:
    return np.fromiter(items, dtype=object, count=len(items)).reshape(shape)


def _from_v5(value: Any, field_names: Collection[str]) -> Any:
    """Convert a `value` from `scipy.io.loadmat`, keeping only the struct fields in `field_names`."""
    if sparse.issparse(value):
        return sparse.csc_array(value)
    value = np.asarray(value)
    if value.dtype.names:
        names = [name for name in value.dtype.names if name in field_names]
        structs = [{name: _from_v5(record[name], field_names) for name in names} for record in value.flat]
        return structs[0] if len(structs) == 1 else structs
    if value.dtype == object:
        return _build_cell([None if item is None else _from_v5(item, field_names) for item in value.flat], value.shape)
    return "".join(value.flat) if value.dtype.kind == "U" else value


def _read_array(dataset: h5py.Dataset) -> np.ndarray:
    if dataset.nbytes > MAX_ARRAY_BYTES:
        size = f"{dataset.nbytes / 1e9:.0f} GB, over the limit of {MAX_ARRAY_BYTES / 1e9:.0f} GB"
        raise InputError(f"the array {dataset.name} takes {size}")
    return np.transpose(dataset[()])


def _from_hdf5(node: Any, field_names: Collection[str]) -> Any:
    """Convert a `node` of a version 7.3 file, keeping only the struct fields in `field_names`."""
    matlab_class = node.attrs.get("MATLAB_class")
    matlab_class = matlab_class.decode() if isinstance(matlab_class, bytes) else matlab_class
    if "MATLAB_sparse" in node.attrs:
        starts = _read_array(node["jc"]).ravel().astype(np.int64)
        shape = (int(node.attrs["MATLAB_sparse"]), len(starts) - 1)
        if "data" not in node:
            return sparse.csc_array(shape)
        rows = _read_array(node["ir"]).ravel().astype(np.int64)
        return sparse.csc_array((_read_array(node["data"]).ravel(), rows, starts), shape=shape)
    if isinstance(node, h5py.Group):
        fields = {name: _from_hdf5(node[name], field_names) for name in node if name in field_names}
        # A struct array stores each field as references that, unlike a cell's, have no class.
        if any(isinstance(node[n], h5py.Dataset) and "MATLAB_class" not in node[n].attrs for n in fields):
            records = zip(*(field.flat for field in fields.values()), strict=True)
            return [dict(zip(fields, record, strict=True)) for record in records]
        return fields
    if node.attrs.get("MATLAB_empty"):
        return "" if matlab_class == "char" else np.zeros((0, 0))
    array = _read_array(node)
    if array.dtype == object:
        return _build_cell([_from_hdf5(node.file[reference], field_names) for reference in array.flat], array.shape)
    return array.astype("<u2").tobytes().decode("utf-16-le") if matlab_class == "char" else array


def load_mat(path: Path, variables: Collection[str], fields: Collection[str] = ()) -> dict[str, Any]:
    """Return the `variables` that the file `path` contains. Structs keep only `fields`."""
    if h5py.is_hdf5(path):
        with h5py.File(path) as file:
            return {name: _from_hdf5(file[name], fields) for name in variables if name in file}
    if path.stat().st_size > MAX_V5_FILE_BYTES:
        raise InputError(f"{path} is over the limit of 2 GB for this MATLAB format; save it with -v7.3")
    contents = io.loadmat(path, variable_names=list(variables))
    return {name: _from_v5(contents[name], fields) for name in variables if name in contents}


def read_column_count(path: Path, variable: str) -> int:
    """Return the column count of the matrix `variable`, reading only the headers of `path`."""
    if not h5py.is_hdf5(path):
        return {name: shape for name, shape, _ in io.whosmat(path)}[variable][1]
    with h5py.File(path) as file:
        node = file[variable]
        return node["jc"].size - 1 if "MATLAB_sparse" in node.attrs else node.shape[0]


def unwrap_cell(value: Any) -> Any:
    """Return the first element of the cell `value`, such as the nominal scenario. Return a non-cell unchanged."""
    while isinstance(value, np.ndarray) and value.dtype == object:
        value = value.flat[0] if value.size else np.zeros(0)
    return value


def decode_matlab_indices(name: str, indices: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """Return the boolean array of `shape` for MATLAB's linear `indices`, which are 1-based and in Fortran order."""
    mask = np.zeros(int(np.prod(shape)), dtype=bool)
    if indices.size and not 1 <= indices.min() <= indices.max() <= mask.size:
        raise InputError(f"{name} has voxel indices outside the {'×'.join(map(str, shape))} grid")
    mask[indices.ravel().astype(np.int64) - 1] = True
    return mask.reshape(shape, order="F")


def validate_influence_matrix(name: str, matrix: Any, voxel_count: int) -> sparse.csc_array:
    """Validate the dose influence `matrix` [voxel_count, beamlets] and return it as float32."""
    matrix = sparse.csc_array(matrix, dtype=np.float32)
    if matrix.shape[0] != voxel_count:
        raise InputError(f"{name} has {matrix.shape[0]} rows, but the dose grid has {voxel_count} voxels")
    matrix.check_format(full_check=True)
    if not np.isfinite(matrix.data).all():
        raise InputError(f"{name} has doses that are not numbers")
    return matrix
