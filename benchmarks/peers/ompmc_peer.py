"""Monte Carlo dose of one square 6 MV field in water of varying density, from ompMC.

Run by the peer's own interpreter: python ompmc_peer.py PHANTOM.npz DOSE.npy

The phantom has voxel boundaries `x_mm`, `y_mm` and `z_mm`, and `density` [x, y, z]. The beam runs along z through
x = y = 0, from a point source `ssd_mm` before the first boundary, where its side is `side_mm`. Dose is per photon.
"""

import sys

import numpy as np
import ompmc

MIN_DENSITY = 0.0012  # the density of air


def main(source, out):
    phantom = np.load(source)
    density = np.asfortranarray(np.maximum(phantom["density"], MIN_DENSITY), dtype=np.float64)
    bounds_cm = [phantom[axis] / 10 for axis in ("x_mm", "y_mm", "z_mm")]
    geometry = ompmc.Geometry(*bounds_cm, ["H2O700ICRU"], density, np.ones_like(density, dtype=np.int32))
    half_cm = float(phantom["side_mm"]) / 20
    field = ompmc.CollimatedSource(float(phantom["ssd_mm"]) / 10, -half_cm, half_cm, -half_cm, half_cm)
    spectrum = ompmc.Spectrum.from_file(f"{ompmc.data_path()}/spectra/mohan6.spectrum")
    physics = ompmc.Physics(n_split=40, global_pcut=0.03, esave=2.0)
    dose, _ = ompmc.calc_cube(geometry, field, spectrum, physics, n_histories=int(phantom["histories"]))
    np.save(out, dose)


if __name__ == "__main__":
    main(*sys.argv[1:])
