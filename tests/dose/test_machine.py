"""The machine and the dose engine against measured water-tank data and another planning system's dose."""

from dataclasses import asdict, replace
from functools import cache

import numpy as np
import pytest
import yaml
from phantoms import (
    compute_open_field_dose,
    compute_profile_gamma,
    get_grid_axes_mm,
    load_generic_machine,
    make_phantom_patient,
    make_water_tank,
)
from scipy.interpolate import RegularGridInterpolator

from beamzero.benchmarks.monte_carlo import compute_gamma_pass_rate
from beamzero.cases.geometry.structure import Grid
from beamzero.dose.geometry.frame import BeamFrame
from beamzero.dose.machine.fit import BUILDUP_MM, fit_machine
from beamzero.dose.machine.model import OffAxis, load_machine
from beamzero.dose.machine.scans import Scan, ScanModel, read_scans
from beamzero.errors import InputError

OUTPUT_FACTORS = {50.0: 0.906}
HEADER = "curve,ssd_mm,field_mm,depth_mm,off_axis_mm,percent\n"


def make_dose_function(ssd_mm, field_mm):
    """Return the analytical dose as a function of depth and off-axis distance."""
    return lambda depth, off: load_generic_machine().compute_water_dose(
        np.array(ssd_mm), np.array(field_mm), depth, off
    )


@cache
def compute_planes(ssd_mm, field_mm):
    tank = make_water_tank(ssd_mm)
    x, depth, _ = get_grid_axes_mm(tank.grid)
    middle, where = len(x) // 2, np.zeros(tank.grid.shape, dtype=bool)
    where[middle] = where[:, :, middle] = True
    dose = compute_open_field_dose(tank, load_generic_machine(), BeamFrame(0), field_mm, where)
    return [
        RegularGridInterpolator((depth, x), plane, bounds_error=False, fill_value=None)
        for plane in (dose[:, :, middle].T, dose[middle])
    ]


def make_across_function(ssd_mm, field_mm):
    return lambda depth, off: compute_planes(ssd_mm, field_mm)[0]((depth, off))


def make_along_function(ssd_mm, field_mm):
    return lambda depth, off: compute_planes(ssd_mm, field_mm)[1]((depth, off))


@pytest.fixture(scope="module")
def measured(data):
    return data / "beam" / "measured_6mv.csv"


@pytest.mark.parametrize("source", ["pymedphys", "pymcc"])
@pytest.mark.parametrize("model", [make_dose_function, make_across_function])
def test_depth_doses_are_within_two_points_beyond_build_up(measured, model, source):
    scans = read_scans(measured)
    depth_doses = [s for s in scans if not s.is_profile and (s.ssd_mm == 1000) == (source == "pymcc")]
    assert depth_doses
    for scan in depth_doses:
        dose = model(scan.ssd_mm, scan.field_mm)(scan.depth_mm, scan.off_axis_mm)
        error = np.abs(100 * dose / dose.max() - scan.percent)[scan.depth_mm >= BUILDUP_MM]
        assert error.max() <= 2


@pytest.mark.parametrize("model", [make_dose_function, make_across_function])
def test_output_factor_and_calibration(model):
    small, reference = (model(900.0, field)(np.array(100.0), np.array(0.0)) for field in (50.0, 100.0))
    assert small / reference == pytest.approx(OUTPUT_FACTORS[50], rel=0.02)
    assert reference == pytest.approx(1, rel=0.005)


def mask_passing_points(scan, model):
    dose, depth = model(scan.ssd_mm, scan.field_mm), scan.depth_mm[0]
    centre = dose(depth, np.array(0.0))
    return compute_profile_gamma(scan.off_axis_mm, scan.percent, lambda off: 100 * dose(depth, off) / centre) <= 1


@pytest.mark.parametrize("model", [make_dose_function, make_across_function, make_along_function])
def test_profiles_pass_gamma(measured, model):
    profiles = [scan for scan in read_scans(measured) if scan.is_profile]
    assert len(profiles) == 16
    assert min(mask_passing_points(scan, model).mean() for scan in profiles) >= 0.95


def test_a_fit_recovers_the_cone_of_an_unflattened_beam():
    truth = replace(load_generic_machine(), off_axis=OffAxis(100.0, -0.1, -0.3, 1e-4))
    x, depth = np.arange(-130.0, 131, 4), np.arange(2.0, 300, 6)
    blank = [Scan(900, field, depth, 0 * depth, depth) for field in (50, 100, 200)]
    blank += [Scan(900, field, 0 * x + d, x, x) for field in (50, 200) for d in (15, 100, 200)]
    fitted = fit_machine([replace(scan, percent=scan.predict_percent(truth)) for scan in blank], {}, "unflattened")
    radius, depth = np.meshgrid([20.0, 60, 95, 150], [15.0, 150])
    assert fitted.off_axis.compute_factor(radius, depth) == pytest.approx(
        truth.off_axis.compute_factor(radius, depth), abs=0.01
    )


def test_a_refit_reproduces_the_shipped_machine(measured):
    scans = read_scans(measured, "pymedphys")
    refit = fit_machine(scans, OUTPUT_FACTORS, "refit")
    for scan in scans:
        geometry = np.array(scan.ssd_mm), np.array(scan.field_mm), scan.depth_mm, scan.off_axis_mm
        assert refit.compute_water_dose(*geometry) == pytest.approx(
            load_generic_machine().compute_water_dose(*geometry), abs=2e-3
        )


def read_reference_water(directory):
    """Return the open-field scans in `directory`, their 5×5 cm output factor and their reference dose."""

    def read_columns(name):
        lines = [line for line in (directory / name).read_text().splitlines() if not line.startswith("#")]
        position, *curves = np.loadtxt(lines[1:], delimiter=",").T
        for label, dose in zip(lines[0].split(",")[1:], curves, strict=True):
            ssd, field, mode, *depth = label.split("_")
            if mode == "open":
                yield float(ssd[3:]), float(field[1:]), [float(d[1:]) for d in depth], position, dose

    scans, at_isocentre = [], {}
    for ssd, field, _, depth, dose in read_columns("water_pdd.csv"):
        scans.append(Scan(ssd, field, depth, 0 * depth, 100 * dose / dose.max()))
        at_isocentre[ssd, field] = np.interp(100, depth, dose)
    for ssd, field, (depth,), x, dose in read_columns("water_profiles.csv"):
        scans.append(Scan(ssd, field, np.full_like(x, depth), x, 100 * dose / np.interp(0, x, dose)))
    return scans, {50.0: at_isocentre[900, 50] / at_isocentre[900, 100]}, at_isocentre[900, 100]


def test_a_machine_fitted_in_water_passes_gamma_on_tg119(data):
    scans, factors, calibration = read_reference_water(data / "reference_dose")
    machine = fit_machine(scans, factors, "reference")
    fields = np.load(data / "reference_dose" / "tg119_open_fields.npz")
    density = np.ascontiguousarray(fields["density"].T)
    grid = Grid(density.shape, tuple(fields["spacing_xyz_mm"]), tuple(fields["origin_xyz_mm"]))
    body, isocentre = np.ascontiguousarray(fields["mask_BODY"].T), tuple(fields["isocentre_xyz_mm"])
    patient = make_phantom_patient(
        grid, body, {"PTV": fields["mask_OuterTarget"].T}, density=density, isocentre_mm=isocentre
    )
    rates = [
        compute_gamma_pass_rate(
            grid, reference.T.astype(float), calibration * compute_open_field_dose(patient, machine, frame, 100.0)
        )
        for frame, reference in zip(map(BeamFrame, fields["gantry_deg"].tolist()), fields["dose"], strict=True)
    ]
    assert len(rates) == 5
    assert min(rates) >= 0.95


def write_curves_csv(path, extra=""):
    depth_dose = "".join(f"pdd,900,100,{10 * i},0,{100 - 3 * i}\n" for i in range(6))
    profile = "".join(f"crossplane,900,100,50,{x},{100 - abs(x)}\n" for x in (40, 20, 0, -20, -40))
    path.write_text(HEADER + depth_dose + profile + extra)
    return path


def test_scans_are_sorted_and_repeated_readings_averaged(tmp_path):
    _, profile = read_scans(write_curves_csv(tmp_path / "scans.csv", "crossplane,900,100,50,20,82\n"))
    assert profile.off_axis_mm.tolist() == [-40, -20, 0, 20, 40]
    assert profile.percent.tolist() == [60, 80, 100, 81, 60]


@pytest.mark.parametrize(
    "saved",
    [
        lambda text: text.replace(",", ";").replace(".", ","),
        lambda text: text.replace(",", "\t").replace("-", "\N{MINUS SIGN}"),
        lambda text: "sep=,\nLinac 2, annual check\n\n" + text + ",,,,,\n",
        lambda text: text.replace(HEADER, 'Curve,SSD (mm),Field mm,"Depth, mm",Off-axis [mm],Percent\n'),
        lambda text: text.replace(",", ";").replace("_mm", ", mm"),
        lambda text: text.replace("percent", "percent,checked; by"),
        lambda text: "# Columns: " + HEADER + text.replace(",", "\t"),
    ],
)
def test_scans_are_read_as_spreadsheets_save_them(tmp_path, saved):
    path = write_curves_csv(tmp_path / "scans.csv", "crossplane,900,100,50,-42.5,51.25\n")
    path.write_text(saved(path.read_text()), encoding="utf-8-sig", newline="\r\n")
    depth_dose, profile = read_scans(path)
    assert depth_dose.percent.tolist() == [100, 97, 94, 91, 88, 85]
    assert (profile.ssd_mm, profile.off_axis_mm[0], profile.percent[0]) == (900, -42.5, 51.25)


def test_scans_modelled_together_match_the_formula():
    x, depth = np.array([-30.0, 0, 20, 55]), np.array([5.0, 20, 50, 150])
    scans = [Scan(900, 100, 0 * x + 50, x, x), Scan(1000, 50, depth, 0 * x, x), Scan(900, 100, depth, 0 * x, x)]
    for scan, percent in zip(scans, ScanModel(scans)(load_generic_machine()), strict=True):
        dose = make_dose_function(scan.ssd_mm, scan.field_mm)(scan.depth_mm, scan.off_axis_mm)
        assert percent == pytest.approx(100 * dose / dose[scan.off_axis_mm == 0].max())


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("sad_mm: 1000.0", "sad_mm: 100", "in the machine, sad_mm .* 500"),
        ("wide_sigma_mm: 36.0", "wide_sigma_mm: 0", "in scatter, wide_sigma_mm .* greater than 0"),
        ("slope: 0.0", "slope: 3.0", "in off_axis, slope .* 2"),
        ("bend", "curve", "unknown key 'curve' in off_axis"),
        ("growth_per_mm: 0.0\n", "growth_per_mm: .nan\n", "in primary, growth_per_mm must be a number"),
        ("buildup_mm", "build_up_mm", "in primary; did you mean buildup_mm"),
        ("  ", "\t", "indent with spaces"),
        ("head_face_mm: 415.0", "head_face_mm: 41.5", "in clearance, head_face_mm .* 150"),
        ("margin_mm", "margin", "in clearance; did you mean margin_mm"),
    ],
)
def test_a_machine_that_would_give_an_invalid_dose_raises(tmp_path, old, new, message):
    (tmp_path / "linac.yaml").write_text(yaml.safe_dump(asdict(load_generic_machine())).replace(old, new))
    with pytest.raises(InputError, match=message):
        load_machine(str(tmp_path / "linac.yaml"))


@pytest.mark.parametrize(
    ("extra", "message"),
    [
        ("pdd,900,100,ten,0,50\n", "line 13: depth_mm must be a plain number, not 'ten'"),
        ("pdd,900,100,nan,0,50\n", "line 13: depth_mm must be a plain number"),
        ("pdd,900,0,10,0,50\n", "line 13: field_mm must be positive"),
        ("pdd,90,10,1,0,50\n", "line 13: ssd_mm is 90; write distances in mm"),
        ('pdd,"1,000",100,10,0,50\n', "line 13: ssd_mm is 1,000"),
        ("pdd,900,100,12,5,0,96\n", "line 13: there are more cells than columns"),
        ("pdd,900,100,60,0.1,82\n", "line 2: .* off_axis_mm must not vary"),
        ("depth dose,900,50,10,0,100\n", "line 13: .* 5 or more points"),
        ("pdd,900,100,80,0,5000\n", "percent of its maximum"),
    ],
)
def test_bad_rows_are_named(tmp_path, extra, message):
    with pytest.raises(InputError, match=message):
        read_scans(write_curves_csv(tmp_path / "scans.csv", extra))


def test_bad_files_and_options_are_named(tmp_path, measured):
    with pytest.raises(InputError, match="no such file"):
        read_scans(tmp_path / "absent.csv")
    for content, message in [
        (HEADER.replace("ssd_mm", "ssd_cm").encode(), "lacks the columns ssd_mm$"),
        (HEADER.encode("utf-16"), "in UTF-8"),
        (b"", "lacks the columns"),
        (b"x" * 200_000, "must be a CSV file"),
        (HEADER.encode() + b"x" * 200_000, "cannot be read as a CSV file"),
    ]:
        (tmp_path / "bad.csv").write_bytes(content)
        with pytest.raises(InputError, match=message):
            read_scans(tmp_path / "bad.csv")
    with pytest.raises(InputError, match="there are 'pymcc', 'pymedphys'"):
        read_scans(measured, "other")
    with pytest.raises(InputError, match="one profile"):
        read_scans(measured, "pymcc")
    with pytest.raises(InputError, match="output_factors"):
        fit_machine(read_scans(measured), {50.0: 90.6}, "percent")
    with pytest.raises(InputError, match="sad_mm"):
        fit_machine(read_scans(measured), {}, "centimetres", 100.0)


def test_an_older_machine_file_gets_a_flat_beam_and_the_typical_clearance(tmp_path):
    sections = asdict(load_generic_machine())
    del sections["clearance"], sections["off_axis"]
    (tmp_path / "linac.yaml").write_text(yaml.safe_dump(sections))
    older = load_machine(str(tmp_path / "linac.yaml"))
    assert replace(older, off_axis=load_generic_machine().off_axis) == load_generic_machine()
    assert (older.off_axis.compute_factor(np.arange(0.0, 300, 20), np.array(100.0)) == 1).all()
