// Draws the DVH curves, and the table that lists the structures and reads their curves at one dose level.

const DVH_AREA = { left: 56, top: 10, width: 530, height: 335 }; // in the units of the SVG's viewBox
const MAX_TICK_COUNT = 10;

class DvhView {
  /** `state` is the viewer's shared state. */
  constructor(state) {
    this.state = state;
    this.svg = getElement("dvh");
    this.maximumGy = data.levelsGy.at(-1);
    this.drawAxes();
    this.curves = this.appendElement("g", {});
    this.cursor = this.appendElement("line", { class: "cursor", y1: this.toY(0), y2: this.toY(100) });
    this.rows = data.structures.map((structure) => {
      const row = getElement("structure-template").content.firstElementChild.cloneNode(true);
      const [checkbox, key, button] = row.cells[0].children;
      const hasContour = structure.boundaryRange[0] < structure.boundaryRange[1];
      checkbox.ariaLabel = `Show ${structure.name}`;
      key.style.background = structure.colour;
      button.textContent = structure.name;
      if (!hasContour) button.after(" (contour omitted for size)");
      getElement("structures").append(row);
      return { structure, row, checkbox, button };
    });
  }

  toX = (doseGy) => DVH_AREA.left + (DVH_AREA.width * doseGy) / this.maximumGy;
  toY = (percent) => DVH_AREA.top + DVH_AREA.height * (1 - percent / 100);

  /** Return the dose in Gy under the pointer of `event`. */
  findDoseGy(event) {
    const { x } = new DOMPoint(event.clientX, event.clientY).matrixTransform(this.svg.getScreenCTM().inverse());
    return (this.maximumGy * (x - DVH_AREA.left)) / DVH_AREA.width;
  }

  appendElement(tag, attributes, parent = this.svg) {
    const element = document.createElementNS(this.svg.namespaceURI, tag);
    for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
    return parent.appendChild(element);
  }

  drawAxes() {
    const [left, right, bottom, top] = [this.toX(0), this.toX(this.maximumGy), this.toY(0), this.toY(100)];
    const magnitude = 10 ** Math.floor(Math.log10(this.maximumGy / MAX_TICK_COUNT));
    const tickGy = magnitude * [1, 2, 5, 10].find((factor) => factor * magnitude * MAX_TICK_COUNT >= this.maximumGy);
    for (let doseGy = 0; doseGy <= this.maximumGy; doseGy += tickGy) {
      const x = this.toX(doseGy);
      this.appendElement("line", { x1: x, x2: x, y1: bottom, y2: top });
      this.appendElement("text", { x, y: bottom + 18 }).textContent = Number(doseGy.toPrecision(6));
    }
    for (let percent = 0; percent <= 100; percent += 20) {
      const y = this.toY(percent);
      this.appendElement("line", { x1: left, x2: right, y1: y, y2: y });
      this.appendElement("text", { x: left - 18, y: y + 4 }).textContent = percent;
    }
    this.appendElement("text", { x: (left + right) / 2, y: bottom + 38 }).textContent = "Dose (Gy)";
    this.appendElement("text", { x: -(top + bottom) / 2, y: 14, transform: "rotate(-90)" }).textContent = "Volume (%)";
  }

  drawCurves() {
    const { dose, reference, highlighted } = this.state;
    getElement("dvh-caption").textContent = dose.label + (reference ? ` (solid), ${reference.label} (dashed)` : "");
    this.curves.replaceChildren();
    for (const { structure, checkbox } of this.rows) {
      checkbox.checked = structure.isVisible;
      if (!structure.isVisible) continue;
      [dose, reference].filter(Boolean).forEach((shownDose, column) => {
        const toPoint = (levelGy, index) => [this.toX(levelGy), this.toY(readDvh(structure, shownDose, index))];
        const points = data.levelsGy.map(toPoint).join(" ");
        const { classList } = this.appendElement("polyline", { points, stroke: structure.colour }, this.curves);
        classList.toggle("reference", column === 1);
        classList.toggle("highlighted", structure === highlighted);
      });
    }
  }

  /** Move the cursor to the stored level nearest to `doseGy`, list each curve's volume there, and return the level. */
  readCurves(doseGy) {
    const index = clamp(Math.round(doseGy / data.levelsGy[1]), 0, data.levelsGy.length - 1);
    const levelGy = data.levelsGy[index];
    for (const name of ["x1", "x2"]) this.cursor.setAttribute(name, this.toX(levelGy));
    ["dose", "reference"].forEach((role, column) => {
      const dose = this.state[role];
      getElement(`${role}-heading`).textContent = dose ? `V${levelGy}Gy, ${dose.label}` : "";
      for (const { structure, row } of this.rows) {
        row.cells[column + 1].textContent = dose ? `${readDvh(structure, dose, index).toFixed(2)}%` : "";
      }
    });
    return levelGy;
  }
}
