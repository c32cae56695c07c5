// Holds the viewer's state, and connects the controls to the views.

const DIFFERENCE_RANGE = 0.25; // half the width of the difference's colour scale, as a fraction of the prescription
const DIFFERENCE_FADE = 0.05; // the wash fades out below this difference, as a fraction of the prescription
const WHEEL_STEP = 40; // the wheel distance in pixels for one slice, so that touchpads do not skip slices

const state = { voxel: clampVoxel(data.structures[0].centres[0]), levelGy: data.prescriptionGy, highlighted: null };
const sliceViews = data.planes.map((plane) => new SliceView(plane, state));
const dvhView = new DvhView(state);

/** Return the quantity that the wash shows, with its colour scale and the factor on its opacity. */
function buildWash({ dose, reference, isDifference }) {
  const readDoseGy = (voxel) => readVolume(dose.volume, voxel);
  if (!isDifference) {
    const [lowGy, highGy] = data.washRangeGy;
    const getWeight = (doseGy) => Number(doseGy >= lowGy);
    return { readGy: readDoseGy, getWeight, lowGy, highGy, colours: data.washColours, label: dose.label };
  }
  return {
    readGy: (voxel) => readDoseGy(voxel) - readVolume(reference.volume, voxel),
    lowGy: -DIFFERENCE_RANGE * data.prescriptionGy,
    highGy: DIFFERENCE_RANGE * data.prescriptionGy,
    getWeight: (differenceGy) => Math.min(Math.abs(differenceGy) / (DIFFERENCE_FADE * data.prescriptionGy), 1),
    colours: data.differenceColours,
    label: `${dose.label} − ${reference.label}`,
  };
}

function drawColourBar({ colours, lowGy, highGy, label }) {
  const bar = getElement("colour-bar");
  bar.style.backgroundImage = `linear-gradient(to right, ${colours.map((colour) => `rgb(${colour})`)})`;
  const [below, above] = state.isDifference ? ["≤ ", "≥ "] : ["", ""];
  const texts = [`${below}${lowGy.toFixed(1)} Gy`, label, `${above}${highGy.toFixed(1)} Gy`];
  texts.forEach((text, index) => (bar.children[index].textContent = text));
}

/** Show the doses, the position and the structures at `voxel`. Interpolated doses are marked as approximate. */
function showReadout(voxel) {
  const doses = [state.dose, state.reference].filter(Boolean);
  const readings = doses.map(({ label, volume }) => [label, readVolume(volume, voxel)]);
  if (state.reference) readings.push(["difference", readings[0][1] - readings[1][1]]);
  const formatReading = ([label, doseGy]) => `${label}: ${isStored(voxel) ? "" : "≈"}${doseGy.toFixed(2)} Gy`;
  getElement("dose-readout").textContent = readings.map(formatReading).join(" · ");
  const names = data.structures.filter((structure) => containsVoxel(structure, voxel)).map(({ name }) => name);
  const position = `(${voxel.map(formatCoordinate).join(", ")}) mm`;
  getElement("position-readout").textContent = position + (names.length ? `, in ${names.join(", ")}` : "");
}

function drawSlices() {
  for (const view of sliceViews) view.draw();
  showReadout(state.voxel);
}

function drawViews() {
  drawSlices();
  dvhView.drawCurves();
}

function applyControls() {
  state.dose = data.doses[getElement("dose").value];
  state.reference = data.doses[getElement("reference").value];
  getElement("difference").disabled = !state.reference;
  state.isDifference = Boolean(state.reference) && getElement("difference").checked;
  state.ctWindow = data.ctWindows[getElement("ct-window").value][1];
  state.opacity = getElement("opacity").valueAsNumber;
  if (state.zoom !== getElement("zoom").valueAsNumber) state.zoomCentre = state.voxel;
  state.zoom = getElement("zoom").valueAsNumber;
  state.wash = buildWash(state);
  getElement("maximum").textContent = `Go to the ${state.isDifference ? "largest difference" : "maximum"}`;
  drawColourBar(state.wash);
  dvhView.readCurves(state.levelGy);
  drawViews();
}

function moveToVoxel(voxel) {
  state.voxel = clampVoxel(voxel);
  drawSlices();
}

function jumpToVoxel(voxel) {
  state.zoomCentre = clampVoxel(voxel);
  moveToVoxel(voxel);
}

function setVisible(structures, isVisible) {
  for (const structure of structures) structure.isVisible = isVisible;
  drawViews();
}

for (const view of sliceViews) {
  const { canvas, slider, normal } = view;
  let wheelDistance = 0;
  getElement("planes").append(view.figure);
  slider.oninput = () => moveToVoxel(state.voxel.with(normal, slider.valueAsNumber));
  canvas.onpointerleave = () => showReadout(state.voxel);
  canvas.onpointerdown = canvas.onpointermove = (event) =>
    (event.buttons === 1 ? moveToVoxel : showReadout)(view.findVoxel(event));
  canvas.onwheel = (event) => {
    event.preventDefault();
    wheelDistance += event.deltaY;
    if (Math.abs(wheelDistance) < WHEEL_STEP) return;
    moveToVoxel(state.voxel.with(normal, state.voxel[normal] - Math.sign(wheelDistance)));
    showReadout(view.findVoxel(event));
    wheelDistance = 0;
  };
}

for (const { structure, row, checkbox, button } of dvhView.rows) {
  let jumpCount = 0;
  checkbox.onchange = () => setVisible([structure], checkbox.checked);
  button.onclick = () => {
    jumpToVoxel(structure.centres[jumpCount++ % structure.centres.length]);
    setVisible([structure], true);
  };
  row.onpointerenter = row.onpointerleave = (event) => {
    state.highlighted = event.type === "pointerenter" ? structure : null;
    if (structure.isVisible) drawViews();
  };
}

dvhView.svg.onpointerdown = dvhView.svg.onpointermove = (event) => {
  getElement("level").value = state.levelGy = dvhView.readCurves(dvhView.findDoseGy(event));
};
getElement("level").value = state.levelGy;
getElement("level").oninput = ({ target }) => (state.levelGy = dvhView.readCurves(target.valueAsNumber || 0));
getElement("show-all").onclick = () => setVisible(data.structures, true);
getElement("hide-all").onclick = () => setVisible(data.structures, false);
getElement("maximum").onclick = () =>
  jumpToVoxel(state.isDifference ? findLargestDifference(state.dose, state.reference) : state.dose.maximumVoxel);

for (const id of ["dose", "reference"]) {
  getElement(id).append(...data.doses.map(({ label, index }) => new Option(label, index)));
}
getElement("ct-window").append(...data.ctWindows.map(([label], index) => new Option(label, index)));
for (const id of ["dose", "reference", "difference", "ct-window", "opacity", "zoom"]) {
  getElement(id).oninput = applyControls;
}
getElement("viewer").hidden = false;
applyControls();
window.onresize = drawSlices;
