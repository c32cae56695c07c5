"""The viewer in a plan's report, operated in headless Chromium and checked against the plan's own arrays."""

import io
import re
import shutil
from dataclasses import replace

import numpy as np
import pytest
from dicom_writer import BONE_MM, build_pelvis_rois, write_pelvis
from matplotlib import colormaps
from matplotlib.colors import to_rgb
from matplotlib.image import imread
from small import make_plan_config, plan_at_angles

from beamzero import load_case
from beamzero.benchmarks.dicom_series import SyntheticRoi, make_cylinder
from beamzero.cases.geometry.structure import Structure
from beamzero.cases.patient import Patient
from beamzero.planning.task import PlanningInputs
from beamzero.reports.baselines import Baselines
from beamzero.reports.figures import TARGET_COLOURS
from beamzero.reports.figures_plan import assign_structure_colours
from beamzero.reports.plan import render_plan_report
from beamzero.reports.render import render_template
from beamzero.reports.viewer import volumes
from beamzero.reports.viewer.page import build_viewer

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
CHROMIUM_FLAGS = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]
ODD_NAMES = ["</script><b>x", "<!--<script>", "a\"b'c\\`${d}`&amp;", "line\u2028break", "__proto__", "直腸 {{ 7 }}"]
CLINIC_GRADIENT_GY_PER_MM = np.array([0.1, -0.07, 0.2])
AXIAL, CORONAL, SAGITTAL = range(3)
ROUNDING_GY = 0.0051

pytestmark = pytest.mark.skipif(CHROMIUM is None, reason="the viewer's tests need Chromium on PATH")


@pytest.fixture(scope="module")
def browser():
    with pytest.importorskip("playwright.sync_api").sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=CHROMIUM, args=CHROMIUM_FLAGS)


@pytest.fixture(scope="module")
def plans(tmp_path_factory):
    """Return a plan and its baseline. Their case has odd structure names, and a clinic's dose that is linear."""
    directory = tmp_path_factory.mktemp("case")
    write_pelvis(
        directory, rois=[*build_pelvis_rois(), SyntheticRoi("Marker", make_cylinder((-30, 20), (8, 8), [0, 3]))]
    )
    case = load_case(directory)
    points_mm = case.grid.compute_points_mm(np.arange(case.body.size))
    case = replace(
        case,
        structures=case.structures | dict.fromkeys(ODD_NAMES, case.structures["Marker"]),
        clinic_dose_gy=compute_clinic_gy(points_mm).reshape(case.grid.shape).astype(np.float32),
    )
    config = make_plan_config(sequence=False, prescription=60)
    inputs = PlanningInputs.from_case(case, config)
    plan, baseline = (plan_at_angles(inputs, config, angles_deg) for angles_deg in ([20, 130, 250], [0, 90]))
    return replace(plan, shift_mm=0), replace(baseline, method="equispaced")


@pytest.fixture(scope="module")
def plan(plans):
    return plans[0]


@pytest.fixture(scope="module")
def report_path(plans, tmp_path_factory):
    path = tmp_path_factory.mktemp("out") / "report.html"
    path.write_text(render_plan_report(plans[0], Baselines([plans[1]])), encoding="utf-8")
    return path


@pytest.fixture(scope="module")
def shared_page(browser):
    return browser.new_page(viewport={"width": 1200, "height": 1300})


@pytest.fixture
def page(shared_page, report_path):
    """Return the freshly loaded report. The test fails if the page logs an error or requests another resource."""
    events = []
    listeners = {
        "pageerror": lambda error: events.append(error),
        "console": lambda message: events.append(message.text),
        "request": lambda request: request.url.startswith(("file:", "data:")) or events.append(request.url),
    }
    for name, listener in listeners.items():
        shared_page.on(name, listener)
    shared_page.goto(report_path.as_uri())
    shared_page.wait_for_selector("#viewer")
    yield shared_page
    for name, listener in listeners.items():
        shared_page.remove_listener(name, listener)
    assert not events


def compute_clinic_gy(points_mm):
    return 60 + points_mm @ CLINIC_GRADIENT_GY_PER_MM


def move_pointer(page, plane, right, down):
    """Move the pointer to the fractions `right` and `down` of the image of `plane`, and return its position in mm."""
    canvas = page.locator("canvas").nth(plane)
    canvas.scroll_into_view_if_needed()
    box = canvas.bounding_box()
    page.mouse.move(box["x"] + right * box["width"], box["y"] + down * box["height"])
    return read_position_mm(page)


def read_position_mm(page):
    return np.array(re.match(r"\((.*?)\)", page.text_content("#position-readout"))[1].split(","), dtype=float)


def read_voxel(page, grid):
    return tuple(np.rint((read_position_mm(page) - grid.origin_mm) / grid.spacing_mm).astype(int))


def read_doses_gy(page):
    return [float(number) for number in re.findall(r"(-?[\d.]+) Gy", page.text_content("#dose-readout"))]


def read_image(page, plane):
    """Return the RGB pixels [rows, columns, 3] of the image of `plane`, from 0 to 1."""
    return imread(io.BytesIO(page.locator("canvas").nth(plane).screenshot()))[..., :3]


def get_row(page, name):
    return page.locator("#structures tr").filter(has=page.get_by_role("button", name=name, exact=True))


@pytest.mark.parametrize(("plane", "right", "down"), [(AXIAL, 0, 1), (CORONAL, 0, 2), (SAGITTAL, 1, 2)])
def test_pointer_reads_the_dose_in_every_plane_and_slice(page, plan, plane, right, down):
    grid, normal = plan.patient.grid, 3 - right - down
    start_mm = move_pointer(page, plane, 0.46, 0.47)
    expected_signs = np.zeros(3)
    expected_signs[[right, down]] = 1, 1 if plane == AXIAL else -1  # radiological orientation
    assert np.array_equal(np.sign(move_pointer(page, plane, 0.55, 0.54) - start_mm), expected_signs)
    voxel = read_voxel(page, grid)
    assert plan.dose_gy[voxel] > 5 and read_doses_gy(page) == pytest.approx([plan.dose_gy[voxel]], abs=ROUNDING_GY)

    page.mouse.wheel(0, -100)
    slider = page.locator("#planes input").nth(plane)
    page.wait_for_function(
        "([slider, index]) => slider.value == index", arg=[slider.element_handle(), int(voxel[normal]) + 1]
    )
    next_voxel = tuple(voxel + np.eye(3, dtype=int)[normal])
    assert read_voxel(page, grid) == next_voxel
    assert read_doses_gy(page) == pytest.approx([plan.dose_gy[next_voxel]], abs=ROUNDING_GY)
    slider.press("ArrowLeft")
    assert read_voxel(page, grid)[normal] == voxel[normal]


def test_image_shows_the_ct_the_wash_and_the_contour_where_the_pointer_reads_them(page, plan):
    page.click("#hide-all")
    page.fill("#opacity", "0")
    page.select_option("#ct-window", label="Bone")
    image = read_image(page, AXIAL)
    size = len(image)
    interior = np.pad(np.ones((size - 60, size - 60), dtype=bool), 30)  # without the orientation letters
    is_bone = (image.min(axis=2) > 0.45) & interior
    is_bone &= (is_bone.sum(axis=0) < size / 2) & (is_bone.sum(axis=1, keepdims=True) < size / 2)  # no crosshair
    row, column = np.median(np.nonzero(is_bone), axis=1)
    assert move_pointer(page, AXIAL, column / size, row / size)[:2] == pytest.approx(BONE_MM, abs=3)

    page.fill("#opacity", "1")
    move_pointer(page, AXIAL, 0.53, 0.53)
    maximum_gy = float(page.text_content("#colour-bar span:last-child").split()[0])
    expected_colour = colormaps["turbo"]((read_doses_gy(page)[0] - 6) / (maximum_gy - 6))[:3]
    assert read_image(page, AXIAL)[int(0.53 * size), int(0.53 * size)] == pytest.approx(expected_colour, abs=0.05)

    page.fill("#opacity", "0")
    get_row(page, plan.patient.matched["PTV"]).get_by_role("checkbox").check()
    rows, columns = np.nonzero(np.abs(read_image(page, AXIAL) - to_rgb(TARGET_COLOURS[0])).max(axis=2) < 0.05)
    corners_mm = [move_pointer(page, AXIAL, end(columns) / size, end(rows) / size)[:2] for end in (np.min, np.max)]
    target_mm = plan.patient.target_mm[:, :2]
    assert corners_mm == pytest.approx(np.array([target_mm.min(axis=0), target_mm.max(axis=0)]), abs=3.1)


def test_doses_switch_and_subtract_and_their_maxima_are_found(page, plans):
    (plan, baseline), grid = plans, plans[0].patient.grid
    for label, dose_gy in (("This plan", plan.dose_gy), ("equispaced", baseline.dose_gy)):
        page.select_option("#dose", label=label)
        page.click("#maximum")
        assert dose_gy[read_voxel(page, grid)] == dose_gy.max()
        assert read_doses_gy(page) == pytest.approx([dose_gy.max()], abs=ROUNDING_GY)
    page.select_option("#reference", label="clinic’s RTDOSE")
    page.check("#difference")
    page.click("#maximum")
    voxel, clinic_gy = read_voxel(page, grid), plan.patient.case.clinic_dose_gy
    difference_gy = (baseline.dose_gy - clinic_gy) * plan.patient.case.body
    assert abs(difference_gy[voxel]) == pytest.approx(np.abs(difference_gy).max(), abs=4 * ROUNDING_GY)
    expected_gy = [baseline.dose_gy[voxel], clinic_gy[voxel], difference_gy[voxel]]
    assert read_doses_gy(page) == pytest.approx(expected_gy, abs=2 * ROUNDING_GY)


def test_dvhs_are_read_off_hidden_and_shown(page, plans):
    plan, colours = plans[0], assign_structure_colours(plans[0].patient)
    page.select_option("#reference", label="equispaced")
    page.fill("#level", "25.3")
    for name in (plan.patient.matched["Rectum"], "Marker"):  # planned and unplanned
        expected = [plan.patient.sample_structure_dose(p.dose_gy, name).compute_metric("V25.3") for p in plans]
        cells = get_row(page, name).locator("td").all_text_contents()
        assert [float(cell.rstrip("%")) for cell in cells] == pytest.approx(expected, abs=0.006)
        assert any(0 < percent < 100 for percent in expected)
    tick = page.locator("#dvh text", has_text=re.compile("^30$"))
    tick.hover()
    assert float(page.input_value("#level")) == pytest.approx(30, abs=0.25)

    curves = page.locator("#dvh polyline")
    assert curves.count() == 2 * len(colours)
    get_row(page, plan.patient.matched["Rectum"]).get_by_role("checkbox").uncheck()
    assert curves.count() == 2 * len(colours) - 2 and not page.locator(f"[stroke='{colours['Rectum']}']").count()
    page.click("#show-all")
    assert curves.count() == 2 * len(plan.structure_doses)


def test_structure_names_are_text_and_jump_to_their_structures(page, plan):
    names = page.locator("#structures button").all_text_contents()
    assert sorted(names) == sorted(plan.structure_doses) and set(ODD_NAMES) < set(names)
    page.locator("#structures button").nth(names.index(ODD_NAMES[0])).click()
    assert read_position_mm(page) == pytest.approx((-30, 20, 1.5), abs=3)
    assert all(name in page.text_content("#position-readout") for name in ODD_NAMES)


def test_static_figures_replace_the_viewer_in_print_and_without_scripts(page, browser, report_path):
    def get_visibility(page):
        selectors = "#viewer", "img[alt^='Cumulative']", "img[alt^='Dose wash']"
        return [page.is_visible(selector) for selector in selectors]

    assert get_visibility(page) == [True, False, True]
    page.emulate_media(media="print")
    in_print = get_visibility(page)
    page.emulate_media(media="screen")
    with browser.new_context(java_script_enabled=False) as context:
        scriptless_page = context.new_page()
        scriptless_page.goto(report_path.as_uri())
        assert in_print == get_visibility(scriptless_page) == [False, True, True]


def test_subsampled_dose_is_interpolated_and_each_part_of_a_target_is_reached(page, plan, tmp_path, monkeypatch):
    case, grid = plan.patient.case, plan.patient.grid
    centres_mm = np.array([(-40, -20, -9), (35, 15, 12)])
    distances_mm = np.linalg.norm(grid.compute_points_mm(plan.patient.voxels)[:, None] - centres_mm, axis=2)
    target = Structure.from_voxels(grid, plan.patient.voxels[(distances_mm < (9, 6)).any(axis=1)])
    patient = Patient(replace(case, structures={"PTV": target}), plan.patient.protocol, {"PTV": "PTV"})
    monkeypatch.setattr(volumes, "MAX_VALUE_COUNT", len(patient.voxels))  # half of what the CT and one dose need
    viewer = build_viewer(patient, {"linear": case.clinic_dose_gy}, {"PTV": "red"})
    path = tmp_path / "viewer.html"
    path.write_text('<meta charset="utf-8">' + render_template("viewer.html", viewer=viewer), encoding="utf-8")
    page.goto(path.as_uri())
    for centre_mm in centres_mm:
        page.click("#structures button")
        assert read_position_mm(page) == pytest.approx(centre_mm, abs=2) and "≈" not in page.text_content("#readout")
    is_approximate = []
    for _ in range(8):
        page.locator("#planes input").nth(SAGITTAL).press("ArrowLeft")
        is_approximate.append("≈" in page.text_content("#readout"))
        assert read_doses_gy(page) == pytest.approx([case.clinic_dose_gy[read_voxel(page, grid)]], abs=2 * ROUNDING_GY)
    assert any(is_approximate)
