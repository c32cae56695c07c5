"""matRad and CORT cases: the public samples, and small ones whose every dose is known."""

import pickle
from dataclasses import replace

import h5py
import numpy as np
import pytest
import torch
from scipy import io, sparse

from beamzero.cases.readers import read_case
from beamzero.dose.geometry.frame import BeamFrame
from beamzero.dose.supplied import SuppliedMatrices
from beamzero.errors import InputError

SHAPE = (6, 8, 4)  # [y, x, z]


def make_cell(*rows):
    array = np.empty((len(rows), len(rows[0])), dtype=object)
    for index in np.ndindex(array.shape):
        array[index] = rows[index[0]][index[1]]
    return array


def to_matlab_indices(box, shape=SHAPE):
    mask = np.zeros(shape, dtype=bool)
    mask[box] = True
    return np.flatnonzero(mask.ravel(order="F"))[:, None] + 1.0


def make_axes(shape, size_mm):
    """Return a grid whose first corner is at (100, 200, 300) mm."""
    counts = {"x": shape[1], "y": shape[0], "z": shape[2]}
    centres = {a: 100 * (i + 1) + size_mm * (np.arange(n) + 0.5) for i, (a, n) in enumerate(counts.items())}
    return centres | {"resolution": dict.fromkeys("xyz", size_mm), "dimensions": np.array(shape, dtype=float)}


def make_coordinate_matrix(grid):
    """Return a matrix of three beamlets, whose doses are each voxel's x, y and z."""
    x, y, z = np.meshgrid(grid["x"], grid["y"], grid["z"])
    return sparse.csc_array(np.column_stack([axis.ravel(order="F") for axis in (x, y, z)]))


def make_workspace():
    hu = np.zeros(SHAPE)
    hu[2:4, 6:8] = 800
    dose_grid = make_axes((3, 4, 2), 10.0)
    return {
        "ct": make_axes(SHAPE, 5.0) | {"cubeHU": make_cell([hu])},
        "cst": make_cell(
            [0.0, "Tumour", "TARGET", make_cell([to_matlab_indices(np.s_[2:4, 6:8, 0:2])])],
            [1.0, "Körper", "OAR", make_cell([to_matlab_indices(np.s_[:])])],
            [2.0, "Undrawn", "OAR", make_cell([np.zeros((0, 0))])],
        ),
        "dij": {
            "doseGrid": dose_grid,
            "physicalDose": make_cell([make_coordinate_matrix(dose_grid)]),
            "beamNum": np.array([1.0, 1.0, 2.0]),
        },
        "stf": np.array([(30.0, 0.0), (-90.0, 45.0)], dtype=[("gantryAngle", "O"), ("couchAngle", "O")]),
    }


def store_value(group, name, value):
    """Write `value` as MATLAB 7.3 lays it out."""

    def store_references(items):
        hidden = group.file.require_group("#refs#")
        stored = [store_value(hidden, f"{group.name}/{name}/{len(hidden)}".replace("/", "."), i) for i in items.flat]
        return np.array([node.ref for node in stored], dtype=h5py.ref_dtype).reshape(items.shape).T

    if isinstance(value, dict):
        node, kind = group.create_group(name), "struct"
        for field, content in value.items():
            store_value(node, field, content)
    elif sparse.issparse(value):
        node, kind = group.create_group(name), "double"
        node.attrs["MATLAB_sparse"] = np.uint64(value.shape[0])
        node.update(data=value.data, ir=value.indices.astype("u8"), jc=value.indptr.astype("u8"))
    elif isinstance(value, str):
        node, kind = group.create_dataset(name, data=np.array([[ord(c)] for c in value], dtype="u2")), "char"
    elif (value := np.atleast_2d(value)).dtype.names:
        node, kind = group.create_group(name), "struct"
        node.update({field: store_references(value[field]) for field in value.dtype.names})
    elif value.dtype == object:
        node, kind = group.create_dataset(name, data=store_references(value)), "cell"
    else:
        node, kind = group.create_dataset(name, data=value.T if value.size else value.shape), "double"
        if not value.size:
            node.attrs["MATLAB_empty"] = 1
    node.attrs["MATLAB_class"] = np.bytes_(kind)
    return node


def save_v73(path, variables):
    with h5py.File(path, "w", userblock_size=512) as file:
        for name, value in variables.items():
            store_value(file, name, value)


@pytest.mark.parametrize("save", [io.savemat, save_v73])
def test_a_case_with_dij_is_on_the_dose_grid_with_rows_in_its_order(tmp_path, save):
    save(tmp_path / "phantom.mat", make_workspace())
    case = pickle.loads(pickle.dumps(read_case(tmp_path / "phantom.mat")))
    assert (case.name, case.grid.shape, case.grid.origin_mm) == ("phantom", (4, 3, 2), (105, 205, 305))
    tumour = case.structures["Tumour"]
    assert (tumour.kind, tumour.volume_cc) == ("target", pytest.approx(1))
    assert tumour.centroid_mm == pytest.approx((135, 215, 305))
    assert case.hu.flat[tumour.voxels].tolist() == [800]
    assert case.body.all() and case.structures["Undrawn"].centroid_mm is None
    assert (case.influence.gantry_deg, case.influence.couch_deg) == ((30, 270), (0, 45))
    doses = sparse.hstack([case.influence.load(0), case.influence.load(1)]).toarray()
    assert doses == pytest.approx(case.grid.compute_points_mm(np.arange(24)))


def test_an_old_workspace_has_density_and_its_dij_on_the_ct_grid(tmp_path):
    ct = make_axes(SHAPE, 2.0)
    old = {
        "ct": ct | {"cube": make_cell([np.full(SHAPE, 1.25)])},
        "cst": make_workspace()["cst"][1:2],
        "dij": {"physicalDose": make_coordinate_matrix(ct), "beamNum": np.ones(3)},
        "pln": {"gantryAngles": 72.0, "couchAngles": 0.0},
    }
    io.savemat(tmp_path / "old.mat", old)
    case = read_case(tmp_path)
    assert case.hu is None and case.density == pytest.approx(1.25)
    assert (case.grid.spacing_mm, case.influence.gantry_deg) == ((2, 2, 2), (72,))
    assert case.influence.load(0).toarray() == pytest.approx(case.grid.compute_points_mm(np.arange(192)))


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda w: w.pop("cst"), "no variable cst"),
        (lambda w: w.pop("stf"), "2 beams but there are 0 angles"),
        (lambda w: w["ct"].pop("resolution"), "'resolution' is missing"),
        (lambda w: w["dij"].pop("doseGrid"), "24 rows, but the dose grid has 192"),
        (lambda w: w["dij"].update(beamNum=np.ones(2)), "2 entries for 3 beamlets"),
        (lambda w: w["dij"]["doseGrid"].update(dimensions=np.full(3, 5000)), "over the limit"),
        (lambda w: w.update(cst=make_cell([0, "PTV", "TARGET", make_cell([[0.0]])])), "PTV has voxel indices outside"),
    ],
)
def test_an_inconsistent_workspace_is_refused_with_its_cause(tmp_path, change, cause):
    variables = make_workspace()
    change(variables)
    io.savemat(tmp_path / "bad.mat", variables)
    with pytest.raises(InputError, match=cause):
        read_case(tmp_path / "bad.mat")


def test_a_huge_array_is_refused_before_it_is_read(tmp_path):
    with h5py.File(tmp_path / "huge.mat", "w") as file:
        file.create_dataset("ct/cubeHU", (4000, 4000, 4000), "f8", chunks=True)
    with pytest.raises(InputError, match="512 GB, over the limit"):
        read_case(tmp_path / "huge.mat")


def test_unit_weights_give_the_published_tg119_doses(data):
    case = read_case(data / "matrad" / "tg119_small_matrad.mat")
    assert case.influence.gantry_deg == (0, 72, 144, 216, 288)
    matrix = sparse.hstack([case.influence.load(beam) for beam in range(5)])
    dose_gy = matrix @ np.ones(469)
    means_gy = {name: dose_gy[structure.voxels].mean() for name, structure in case.structures.items()}
    assert means_gy == pytest.approx({"Core": 3.69823, "OuterTarget": 3.69226, "BODY": 0.591815}, rel=1e-5)
    assert case.isocentre_mm == pytest.approx(case.structures["OuterTarget"].centroid_mm)


def test_matrad_s_own_beams_enter_from_the_front_and_the_back(data):
    case = read_case(data / "matrad" / "photons_testData.mat")
    assert case.influence.gantry_deg == (0, 180)
    y_mm = case.grid.compute_points_mm(np.arange(2000))[:, 1]
    front, back = (np.average(y_mm, weights=case.influence.load(beam).sum(axis=1)) for beam in (0, 1))
    assert front < case.isocentre_mm[1] - 5 and back > case.isocentre_mm[1] + 5


def test_the_box_phantom_is_two_cubes(data):
    case = read_case(data / "matrad" / "BOXPHANTOM.mat")
    assert case.structures["BODY"].volume_cc == pytest.approx(24.3**3)
    assert case.structures["OuterTarget"].volume_cc == pytest.approx(6.3**3)
    assert case.influence is None and not case.hu[case.body].any()


def test_the_cort_prostate_has_its_published_volumes_the_right_way_round(data):
    case = read_case(data / "cort" / "prostate")
    for name, volume_cc in {"PTV_68": 182.7, "PTV_56": 256.2, "Bladder": 313.0, "Rectum": 47.6}.items():
        assert case.structures[name].volume_cc == pytest.approx(volume_cc, abs=0.05)
    at = {name: structure.centroid_mm for name, structure in case.structures.items()}
    assert at["Lt_femoral_head"][0] > at["PTV_68"][0] > at["Rt_femoral_head"][0]
    assert at["Rectum"][1] > at["Bladder"][1] and at["Bladder"][2] > at["Penile_bulb"][2]
    targets = np.union1d(case.structures["PTV_68"].voxels, case.structures["PTV_56"].voxels)
    assert case.isocentre_mm == pytest.approx(case.grid.compute_points_mm(targets).mean(axis=0), abs=3)


@pytest.fixture
def cort(tmp_path):
    values = [8, 6, 4, 1.0, -2.0, 3.0, 0.5, -0.5, 0.25]
    (tmp_path / "CTVOXEL_INFO.txt").write_text("".join(f"label = {value}\r\n" for value in values))
    io.savemat(tmp_path / "BODY_VOILIST.mat", {"v": to_matlab_indices(np.s_[:])})
    io.savemat(tmp_path / "PTV_VOILIST.mat", {"v": to_matlab_indices(np.s_[1, 2, 3])})
    centres = {"x": 10 + 5.0 * np.arange(8), "y": 20 + 5.0 * np.arange(6), "z": -30 - 2.5 * np.arange(4)}
    for factor, name in enumerate(["Gantry20_Couch0", "Gantry100_Couch0", "Gantry0_Couch-20"], start=1):
        io.savemat(tmp_path / f"{name}_D.mat", {"D": factor * make_coordinate_matrix(centres)})
    return tmp_path


def test_cort_matrices_follow_their_angles_and_the_case_s_voxels(cort):
    case = pickle.loads(pickle.dumps(read_case(cort)))
    assert case.structures["PTV"].centroid_mm == pytest.approx((20, 25, -37.5))
    assert (case.influence.gantry_deg, case.influence.couch_deg) == ((20, 100, 0), (0, 0, 340))
    for beam in range(3):
        expected = (beam + 1) * case.grid.compute_points_mm(np.arange(192))
        assert case.influence.load(beam).toarray() == pytest.approx(expected)


def test_damaged_cort_files_are_named(cort):
    io.savemat(cort / "Gantry20_Couch0_D.mat", {"D": sparse.eye_array(5, format="csc")})
    with pytest.raises(InputError, match=r"Gantry20_Couch0_D\.mat has 5 rows"):
        read_case(cort).influence.load(0)
    (cort / "PTV_VOILIST.mat").write_text("not MATLAB")
    with pytest.raises(InputError, match=r"PTV_VOILIST\.mat cannot be read"):
        read_case(cort)
    (cort / "CTVOXEL_INFO.txt").unlink()
    with pytest.raises(InputError, match="no CTVOXEL_INFO"):
        read_case(cort)


@pytest.mark.parametrize("save", [io.savemat, save_v73])
def test_cort_beamlets_are_counted_without_loading_a_matrix(cort, save):
    save(cort / "Gantry100_Couch0_D.mat", {"D": sparse.csc_array(np.ones((192, 7)))})
    supplied, loaded = read_case(cort).influence, []
    watched = replace(supplied, load=lambda beam: loaded.append(beam) or supplied.load(beam))
    matrices = SuppliedMatrices(watched, np.arange(192), torch.device("cpu"), cache_mb=1)
    assert (supplied.beamlets, matrices.beamlets, loaded) == ((3, 7, 3), 7, [])
    assert matrices.build_operator(np.array([[2]])).aperture.sum() == 3 and loaded == [2]


@pytest.mark.parametrize("save", [io.savemat, save_v73])
@pytest.mark.parametrize("mode", ["protons", "carbon"])
@pytest.mark.parametrize("variable", ["pln", "stf"])
def test_particle_workspaces_are_refused_and_the_suggestion_works(tmp_path, save, mode, variable):
    variables = make_workspace() | {variable: {"radiationMode": mode}}
    save(tmp_path / "ions.mat", variables)
    with pytest.raises(InputError, match=f"radiation mode is {mode}.*save ct and cst alone"):
        read_case(tmp_path / "ions.mat")
    save(tmp_path / "ions.mat", {name: variables[name] for name in ("ct", "cst")})
    assert read_case(tmp_path / "ions.mat").influence is None


@pytest.mark.parametrize("save", [io.savemat, save_v73])
@pytest.mark.parametrize(
    ("fields", "first_mm"),
    [
        ({}, (-20, -15, -10)),
        ({"dicomInfo": {"ImagePositionPatient": np.array([[-7.0], [8], [90]])}}, (-7, 8, 90)),
        ({"dicomInfo": {"ImagePositionPatient": np.array([-7.0, 8, 90])}, "x": np.zeros((0, 0))}, (-7, 8, 90)),
        ({"dicomInfo": {"ImagePositionPatient": np.zeros(3)}} | make_axes(SHAPE, 5.0), (102.5, 202.5, 302.5)),
    ],
)
def test_the_first_voxel_lies_where_matrad_puts_it(tmp_path, save, fields, first_mm):
    ct = {name: make_workspace()["ct"][name] for name in ("cubeHU", "resolution")}
    save(tmp_path / "patient.mat", {"ct": ct | fields, "cst": make_workspace()["cst"]})
    assert read_case(tmp_path / "patient.mat").grid.origin_mm == pytest.approx(first_mm)


@pytest.mark.parametrize("position", ["HFS", "HFP", "FFS", "FFP"])
def test_supplied_beams_keep_their_direction_in_the_patient_in_any_position(tmp_path, position):
    variables = make_workspace()
    variables["ct"]["dicomInfo"] = {"PatientPosition": position}
    io.savemat(tmp_path / "patient.mat", variables)
    case = read_case(tmp_path / "patient.mat")
    assert case.position == position and any("matRad" in note for note in case.notes) == (position != "HFS")
    ours = zip(case.influence.gantry_deg, case.influence.couch_deg, strict=True)
    for angles_deg, (g, c) in zip(ours, np.radians([(30, 0), (-90, 45)]), strict=True):
        matrad_source = (np.sin(g) * np.cos(c), -np.cos(g), -np.sin(g) * np.sin(c))
        assert BeamFrame(*angles_deg, position).direction == pytest.approx(matrad_source)
