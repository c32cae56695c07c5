"""The pencil-beam dose engine: computes each beam's cells, gains and aperture for the operator of `factored`.

The gains hold the depth doses, and the dose that low density transfers between the parts of the kernel.
"""

from __future__ import annotations

import weakref
from collections import OrderedDict
from collections.abc import Iterable, Iterator, Sequence

import numpy as np
import torch
from scipy import sparse
from torch import Tensor

from beamzero.cases.patient import Patient
from beamzero.dose.beamlets import BeamletGrid, Pair
from beamzero.dose.factored import TABLE_OF_PART, Blurs, CompiledOperator, TorchOperator, build_pencil_operator
from beamzero.dose.fidelity import Fidelity
from beamzero.dose.geometry.beams import MAX_BEAMS
from beamzero.dose.geometry.frame import BeamFrame
from beamzero.dose.low_density import Transport, compute_patient_scatter
from beamzero.dose.machine.model import Machine
from beamzero.dose.raytrace import BeamView, RayTracer, f32, kernel, project_points, u32
from beamzero.errors import InputError
from beamzero.threads import map_in_parallel

MARGIN_MM = 6.0  # beamlets that come this close to the target's projection are used
MAX_FIELD_MM = 600.0
BYTES_PER_VOXEL = 20  # of a beam: two cells and three gains
DEPTH_STEP_MM, MAX_DEPTH_MM = 0.25, 1000.0


class PencilBeam:
    """The `Influence` of the pencil beam. All beams share one `grid` of beamlets, and each has an aperture in it."""

    def __init__(
        self,
        patient: Patient,
        machine: Machine,
        frames: Sequence[BeamFrame],
        voxels: np.ndarray,
        fidelity: Fidelity,
        device: torch.device,
        cache_mb: int,
        field_mm: Pair | None = None,
        leaf_edges_mm: np.ndarray | None = None,
        padding_mm: float = 0.0,
    ) -> None:
        """Set up the dose from each of `frames` to `voxels`, which are flat indices on the patient's grid.

        `field_mm` opens a rectangle, across by up, in place of the beamlets that see the target.
        With `leaf_edges_mm` [pairs + 1], each row of beamlets is a whole number of these leaves.
        `padding_mm` enlarges the grid round the apertures, to leave room for skin flash.
        """
        self._machine, self._frames, self._fidelity = machine, frames, fidelity
        self._tracer = RayTracer(patient.density, patient.grid, patient.isocentre_mm, machine.sad_mm)
        self._points, self._target = (
            patient.compute_offsets_mm(voxels),
            patient.compute_offsets_mm(patient.target_surface),
        )
        self._conformal = field_mm is None
        beamlet_mm = float(fidelity.beamlet_mm), float(fidelity.leaf_mm or fidelity.beamlet_mm)
        field_mm = field_mm or self._compute_field_mm(patient.case.name, padding_mm)
        self.grid = BeamletGrid.from_field(field_mm, beamlet_mm, leaf_edges_mm)
        # Apertures are rasterised on rows of equal height, which are then merged into the grid's.
        self._raster = BeamletGrid.from_field(field_mm, self.grid.beamlet_mm)
        self._raster_overlap_mm = self.grid.compute_row_overlap_mm(self._raster.get_edges_mm(1)).astype(np.float32)
        self.beamlets = self.grid.size
        self._transport = Transport()
        kernels = machine.primary, self._transport.make_halo_kernel(machine.primary), machine.scatter
        self.blurs = Blurs(kernels, self.grid, device)
        depths = np.arange(0, MAX_DEPTH_MM, DEPTH_STEP_MM)
        curves = (
            *(part.compute_depth_dose(depths) for part in machine.kernels),
            compute_patient_scatter(machine.scatter, depths),
        )
        self._depth_doses = np.column_stack(curves).astype(np.float32)

        self.capacity = min(len(frames), max(MAX_BEAMS, cache_mb * 2**20 // (BYTES_PER_VOXEL * len(voxels))))
        self._slots: OrderedDict[int, int] = OrderedDict()  # beam -> row of the arrays below, oldest first
        self._free = list(range(self.capacity))
        # On a CPU an operator reads the cache in place, so its beams are pinned while its array view is alive.
        self._pins: list[tuple[weakref.ref[np.ndarray], set[int]]] = []
        self._cells, self._gains, self._apertures = self._allocate_cache(self.capacity, device)
        # A search uses most candidates. On a GPU all are uploaded at once, so that no later solve waits for one.
        sampled = fidelity.voxels is not None and len(voxels) <= 2 * fidelity.voxels
        self._all_at_once = sampled and self.capacity == len(frames) and not self._gains.is_cpu

    def __getstate__(self) -> dict[str, object]:
        return vars(self) | {"_pins": []}

    def build_operator(self, sets: np.ndarray) -> TorchOperator | CompiledOperator:
        beams = sets.ravel().tolist()
        self.load_beams(beams)
        slots = np.array([self._slots[beam] for beam in beams]).reshape(sets.shape)
        operator = build_pencil_operator(self.blurs, self._cells, self._gains, self._apertures, slots)
        if isinstance(operator, CompiledOperator) and self.capacity < len(self._frames):
            self._pins.append((weakref.ref(operator.cells), set(beams)))
        return operator

    def load_beams(self, beams: Iterable[int]) -> None:
        """Load up to `capacity` `beams` into the cache. The missing beams are computed together, on threads."""
        required, self._pins = set(beams), [pin for pin in self._pins if pin[0]() is not None]
        if len(required) > self.capacity:
            raise ValueError(f"{len(required)} beams do not fit a cache of {self.capacity}")
        for beam in required & self._slots.keys():
            self._slots.move_to_end(beam)
        if required <= self._slots.keys():
            return
        missing = sorted((set(range(self.capacity)) if self._all_at_once else required) - self._slots.keys())
        self._evict_beams(len(missing) - len(self._free), required)
        slots, cache = self._free[: len(missing)], (self._cells, self._gains, self._apertures)
        on_host = self._gains.is_cpu
        host = cache if on_host else self._allocate_cache(len(slots), torch.device("cpu"))
        cells, gains, apertures = (part.numpy() for part in host)
        map_in_parallel(
            lambda job: self._compute_beam(self._frames[job[0]], cells[job[1]], gains[job[1]], apertures[job[1]]),
            zip(missing, slots if on_host else range(len(slots)), strict=True),
        )
        if not on_host:
            rows = torch.as_tensor(slots, device=self._gains.device)
            for part, computed in zip(cache, host, strict=True):
                part.index_copy_(0, rows, computed.to(part.device))
        del self._free[: len(missing)]
        self._slots.update(zip(missing, slots, strict=True))

    def trace_beams(self, beams: Sequence[int]) -> tuple[Tensor, ...]:
        """Return the cells, gains and apertures of `beams` on the host, shaped like the cache, which they bypass."""
        parts = self._allocate_cache(len(beams), torch.device("cpu"))
        jobs = zip((self._frames[beam] for beam in beams), *(part.numpy() for part in parts), strict=True)
        map_in_parallel(lambda job: self._compute_beam(*job), jobs)
        return parts

    def iter_matrix_rows(self, beams: tuple[int, ...]) -> Iterator[sparse.csr_array]:
        used = np.flatnonzero(self.build_operator(np.array([beams])).aperture.cpu().numpy())
        slots = [self._slots[beam] for beam in beams]
        cells, gains = self._cells[slots], self._gains[slots]
        for rows in torch.arange(self._points.shape[1], device=gains.device).split(1024):
            block = gains.new_zeros(len(rows), len(beams), *self.grid.shape)
            for part, blur in enumerate(self.blurs.parts):
                cell, width = cells[:, TABLE_OF_PART[part], rows].T, len(blur.across)
                across = blur.across[cell % width] * gains[:, part, rows].T[..., None]
                block.addcmul_(across[..., None], blur.up[cell // width][..., None, :])
            yield sparse.csr_array(_compress_rows(block.flatten(1).cpu().numpy(), used), (len(rows), len(used)))

    def _compute_field_mm(self, case: str, padding_mm: float) -> Pair:
        """Return the sides of a field that encloses the target and its margins from every gantry angle and frame."""
        radius, height = np.hypot(*self._target[:2]).max(), np.abs(self._target[2]).max()
        if 2 * max(radius, height) > MAX_FIELD_MM:
            raise InputError(f"{case}: the target reaches over {MAX_FIELD_MM / 2:g} mm from the isocentre")
        sad = self._machine.sad_mm
        across, up = radius * sad / np.sqrt(sad**2 - radius**2), height * sad / (sad - radius)
        for frame in self._frames:
            if frame.couch_deg % 180 or frame.collimator_deg % 180:  # the target's length lies partly across
                seen_mm = np.abs(project_points(frame.view_axes, sad, self._target)[:2]).max(axis=1)
                across, up = max(across, seen_mm[0]), max(up, seen_mm[1])
        return 2 * float(across + MARGIN_MM + padding_mm), 2 * float(up + MARGIN_MM + padding_mm)

    def _evict_beams(self, count: int, required: set[int]) -> None:
        """Free `count` slots, least recently used first, keeping the beams `required`.

        If live operators pin too many slots, they retain the old arrays and a new cache is allocated.
        """
        pinned = required.union(*(beams for _, beams in self._pins))
        idle = [beam for beam in self._slots if beam not in pinned]
        if count <= len(idle):
            self._free += [self._slots.pop(beam) for beam in idle[: max(count, 0)]]
            return
        retained = {beam: slot for beam, slot in self._slots.items() if beam in required}
        cache = self._allocate_cache(self.capacity, self._gains.device)
        for new, old in zip(cache, (self._cells, self._gains, self._apertures), strict=True):
            for slot in retained.values():
                new[slot] = old[slot]
        self._cells, self._gains, self._apertures = cache
        self._slots, self._pins = OrderedDict(retained), []
        self._free = sorted(set(range(self.capacity)).difference(retained.values()))

    def _allocate_cache(self, beams: int, device: torch.device) -> tuple[Tensor, ...]:
        """Return uninitialised cells, gains and apertures for `beams` beams.

        NumPy's huge pages are much faster to fill.
        """
        voxels = self._points.shape[1]
        parts = ((beams, 2, voxels), "int32"), ((beams, 3, voxels), "float32"), ((beams, self.beamlets), "float32")
        if device.type == "cpu":
            return tuple(torch.from_numpy(np.empty(shape, kind)) for shape, kind in parts)
        return tuple(torch.empty(shape, dtype=getattr(torch, kind), device=device) for shape, kind in parts)

    def _compute_beam(self, frame: BeamFrame, cells: np.ndarray, gains: np.ndarray, aperture: np.ndarray) -> None:
        """Write the `cells` [2, voxels], `gains` [3, voxels] and `aperture` [beamlets] of the beam `frame`."""
        self._write_factors(self._trace_view(frame), cells, gains)
        aperture.fill(1)
        if self._conformal:
            raster = np.zeros(self._raster.shape, dtype=np.float32)
            projected = project_points(frame.view_axes, float(self._machine.sad_mm), self._target)
            _open_aperture(projected, self.grid.beamlet_mm, raster.shape, raster.ravel())
            aperture[:] = (raster @ self._raster_overlap_mm).ravel() > 0

    def _trace_view(self, frame: BeamFrame) -> BeamView:
        return self._tracer.trace_view(frame, self._points, self._fidelity.ray_mm, self._transport)

    def _write_factors(self, view: BeamView, cells: np.ndarray, gains: np.ndarray) -> None:
        """Write the `cells` [2, voxels] and `gains` [3, voxels] of the voxels in `view`."""
        for table, indices in zip(self.blurs.cells, cells, strict=True):
            _write_cells(view.across_mm, view.up_mm, table.cell_mm, table.axis, table.shape, indices)
        sad_mm, off_axis = float(self._machine.sad_mm), self._machine.off_axis
        horns = float(off_axis.radius_mm), float(off_axis.slope), float(off_axis.bend), float(off_axis.softening_per_mm)
        projected = view.across_mm, view.up_mm, view.magnification, view.depth_mm, view.fractions
        _write_gains(*projected, self._depth_doses, sad_mm, horns, gains)


@kernel
def _write_cells(
    across_mm: np.ndarray, up_mm: np.ndarray, cell_mm: Pair, axis: Pair, shape: tuple[int, int], cells: np.ndarray
) -> None:
    """Write each voxel's flat index in a table of `shape` to `cells`."""
    for v in range(len(cells)):
        i = np.int32(min(max(across_mm[v] / f32(cell_mm[0]) + f32(axis[0]), f32(0)), f32(shape[0] - 1)))
        j = np.int32(min(max(up_mm[v] / f32(cell_mm[1]) + f32(axis[1]), f32(0)), f32(shape[1] - 1)))
        cells[v] = j * shape[0] + i


@kernel
def _write_gains(
    across_mm: np.ndarray,
    up_mm: np.ndarray,
    magnification: np.ndarray,
    depth_mm: np.ndarray,
    fractions: np.ndarray,
    depth_doses: np.ndarray,
    sad_mm: float,
    off_axis: tuple[float, float, float, float],
    gains: np.ndarray,
) -> None:
    """Write each voxel's factors on its primary, halo and scatter table entries to `gains` [3, voxels].

    `depth_doses` is [depths, 3]: primary, scatter, and the scatter that can be lost. `off_axis` has the fields of
    `OffAxis`, whose `factor` is computed here, as is `low_density.divergence`.
    """
    for v in range(len(depth_mm)):  # the look-ups come first, so that the arithmetic vectorises
        row = min(u32(np.int32(depth_mm[v] * f32(1 / DEPTH_STEP_MM) + f32(0.5))), u32(len(depth_doses) - 1))
        gains[0, v], gains[2, v] = depth_doses[row, 0], depth_doses[row, 1] - fractions[2, v] * depth_doses[row, 2]
    one, per_radius, per_sad2 = f32(1), f32(1 / off_axis[0]), f32(1 / (sad_mm * sad_mm))
    slope, bend, softening = f32(off_axis[1]), f32(off_axis[2]), f32(off_axis[3])
    for v in range(len(depth_mm)):
        radius2 = across_mm[v] * across_mm[v] + up_mm[v] * up_mm[v]
        inverse_square = magnification[v] * magnification[v] / (one + radius2 * per_sad2)
        u = min(np.sqrt(radius2) * per_radius, one)
        gains[0, v] *= inverse_square * _compute_exp(u * (slope + u * (bend - softening * depth_mm[v])))
        gains[2, v] *= inverse_square
    for v in range(len(depth_mm)):
        primary, divergence = gains[0, v], np.sqrt(magnification[v])
        halo, far = fractions[0, v] * divergence, fractions[1, v] * divergence
        gains[0, v], gains[1, v] = primary * max(one - halo - far, f32(0)), primary * halo
        gains[2, v] += primary * far


@kernel
def _compute_exp(x: np.float32) -> np.float32:
    """Return exp(`x`), exact to rounding from −6 to 6. Unlike the library's, it lets the calling loop vectorise."""
    eighth, series = x * f32(1 / 8), f32(1)
    for order in range(9, 1, -1):
        series = f32(1) + series * (eighth * f32(1 / order))
    excess = series * eighth  # over 1, which keeps the digits of a small exponent through the squarings
    for _ in range(3):
        excess *= f32(2) + excess
    return f32(1) + excess


@kernel
def _compress_rows(dense: np.ndarray, columns: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the `columns` of `dense` as CSR arrays, in one pass where SciPy's conversion takes five."""
    data, indices = np.empty(len(dense) * len(columns), np.float32), np.empty(len(dense) * len(columns), np.int32)
    starts, count = np.zeros(len(dense) + 1, np.int32), 0
    for row in range(len(dense)):
        for index in range(len(columns)):
            data[count], indices[count] = dense[row, columns[index]], index
            count += 1 if data[count] != 0 else 0
        starts[row + 1] = count
    return data[:count].copy(), indices[:count].copy(), starts


@kernel
def _open_aperture(projected: np.ndarray, beamlet_mm: Pair, shape: tuple[int, int], aperture: np.ndarray) -> None:
    """Set the flat `aperture` to 1 at the beamlets within `MARGIN_MM` of any projected point in `projected`."""
    count, (width, height) = projected.shape[1], shape
    ends = np.empty((4, count), dtype=np.int32)  # the first and the last beamlet across, and up
    for axis in range(2):
        size_mm, middle, last = f32(beamlet_mm[axis]), f32(shape[axis] / 2), f32(shape[axis] - 1)
        for end in range(2):
            margin_mm = f32(MARGIN_MM if end else -MARGIN_MM)
            for p in range(count):
                index = (projected[axis, p] + margin_mm) / size_mm + middle
                ends[2 * axis + end, p] = np.int32(min(max(index, f32(0)), last))
    # Both ends rise with the position, so their sum tells which they are. One point with each pair of sums is enough.
    retained = np.zeros(4 * width * height, dtype=np.int32)
    for p in range(count):
        retained[u32((ends[0, p] + ends[1, p]) * 2 * height + ends[2, p] + ends[3, p])] = p + 1
    for number in retained:
        if number:
            p = u32(number - 1)
            for i in range(ends[0, p], ends[1, p] + 1):
                for j in range(ends[2, p], ends[3, p] + 1):
                    aperture[u32(i * height + j)] = 1
