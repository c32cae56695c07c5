// Draws one anatomical plane: the CT, the dose wash, the contours and the crosshair.

const VIEW_MARGIN = 1.12; // view width over the body's width at zoom 1, which leaves room for the orientation letters
// Marching squares: the corners of a cell in cyclic order, and the midpoint of the edge that follows each.
const CELL_CORNERS = [[0, 0], [1, 0], [1, 1], [0, 1]];
const EDGE_MIDPOINTS = [[0.5, 0], [1, 0.5], [0.5, 1], [0, 0.5]];
const SIDE_POSITIONS = [[0.03, 0.5], [0.97, 0.5], [0.5, 0.035], [0.5, 0.97]]; // left, right, top, bottom

class SliceView {
  /** `plane` is one of `data.planes`, and `state` is the viewer's shared state. */
  constructor(plane, state) {
    Object.assign(this, plane, { state });
    this.figure = getElement("plane-template").content.firstElementChild.cloneNode(true);
    [this.caption, this.canvas, this.slider] = this.figure.children;
    Object.assign(this.slider, { min: gridBox[0][this.normal], max: gridBox[1][this.normal] });
    this.canvas.ariaLabel = this.slider.ariaLabel = `${this.name} slice`;
  }

  /** Return the voxel in the current slice with the horizontal index `u` and the vertical index `v`. */
  getVoxel(u, v) {
    const voxel = [...this.state.voxel];
    voxel[this.axes[0]] = u;
    voxel[this.axes[1]] = v;
    return voxel;
  }

  /** Return the matrix from in-plane indices to the pixels of a square view of side `size`. */
  getTransform(size) {
    const { zoom, zoomCentre } = this.state;
    const [low, high] = gridBox;
    const widthMm = Math.max(...this.axes.map((axis) => (high[axis] - low[axis] + 1) * data.spacingMm[axis]));
    const [scaleU, scaleV] = this.axes.map((axis) => (data.spacingMm[axis] * size * zoom) / (VIEW_MARGIN * widthMm));
    const [u, v] = this.axes.map((axis) => zoomCentre[axis] + ((low[axis] + high[axis]) / 2 - zoomCentre[axis]) / zoom);
    const flip = this.sides[2] === "S" ? -1 : 1; // z grows upwards, and y downwards
    return new DOMMatrix().translate(size / 2, size / 2).scale(scaleU, flip * scaleV).translate(-u, -v);
  }

  /** Return the voxel under the pointer of `event`, limited to the body's bounding box. */
  findVoxel(event) {
    const { left, top, width } = this.canvas.getBoundingClientRect();
    const pixel = { x: event.clientX - left, y: event.clientY - top };
    const { x, y } = this.getTransform(width).inverse().transformPoint(pixel);
    return clampVoxel(this.getVoxel(Math.round(x), Math.round(y)));
  }

  draw() {
    const { voxel, highlighted } = this.state;
    const index = (this.slider.value = voxel[this.normal]);
    this.caption.textContent = `${this.name}, ${"xyz"[this.normal]} = ${formatCoordinate(index, this.normal)} mm`;
    const size = (this.canvas.width = this.canvas.height = Math.round(this.canvas.clientWidth * devicePixelRatio));
    const context = this.canvas.getContext("2d");
    const transform = this.getTransform(size);
    context.setTransform(transform);
    context.drawImage(this.renderImage(), ...this.axes.map((axis) => gridBox[0][axis] - 0.5));
    context.resetTransform();
    context.lineCap = "round";

    const strokePath = (path, colour, width) => {
      const transformed = new Path2D();
      transformed.addPath(path, transform);
      for (const [strokeStyle, lineWidth] of [["#000a", width + 1.4], [colour, width]]) {
        Object.assign(context, { strokeStyle, lineWidth: lineWidth * devicePixelRatio }).stroke(transformed);
      }
    };
    for (const structure of data.structures.filter((structure) => structure.isVisible).reverse()) {
      strokePath(this.traceContour(structure), structure.colour, structure === highlighted ? 4 : 2);
    }
    const { x, y } = transform.transformPoint({ x: voxel[this.axes[0]], y: voxel[this.axes[1]] });
    context.fillStyle = "#fff7";
    context.fillRect(x - 0.5, 0, 1, size);
    context.fillRect(0, y - 0.5, size, 1);
    const font = `bold ${13 * devicePixelRatio}px sans-serif`;
    Object.assign(context, { font, fillStyle: "white", textAlign: "center", textBaseline: "middle" });
    Object.assign(context, { strokeStyle: "black", lineWidth: 3 * devicePixelRatio, lineJoin: "round" });
    SIDE_POSITIONS.forEach(([left, top], side) => {
      context.strokeText(this.sides[side], left * size, top * size);
      context.fillText(this.sides[side], left * size, top * size);
    });
  }

  /** Return a canvas with one pixel for each voxel of the slice: the CT blended with the wash. */
  renderImage() {
    const { wash, ctWindow: [blackHu, whiteHu] } = this.state;
    const [firstU, firstV] = this.axes.map((axis) => gridBox[0][axis]);
    const [width, height] = this.axes.map((axis) => gridBox[1][axis] - gridBox[0][axis] + 1);
    const image = new ImageData(width, height);
    image.data.fill(255);
    for (let pixel = 0; pixel < width * height; pixel++) {
      const voxel = this.getVoxel(firstU + (pixel % width), firstV + Math.floor(pixel / width));
      const grey = 255 * clamp((readVolume(data.ct, voxel) - blackHu) / (whiteHu - blackHu), 0, 1);
      const valueGy = wash.readGy(voxel);
      const fraction = clamp((valueGy - wash.lowGy) / (wash.highGy - wash.lowGy), 0, 1);
      const colour = wash.colours[Math.round(fraction * (wash.colours.length - 1))];
      const opacity = this.state.opacity * wash.getWeight(valueGy);
      colour.forEach((level, channel) => (image.data[4 * pixel + channel] = grey + opacity * (level - grey)));
    }
    const canvas = Object.assign(document.createElement("canvas"), { width, height });
    canvas.getContext("2d").putImageData(image, 0, 0);
    return canvas;
  }

  /** Return the outline of `structure` in the current slice, as a path in in-plane indices. */
  traceContour(structure) {
    const path = new Path2D();
    const [low, high] = structure.box;
    const [axisU, axisV] = this.axes;
    const index = this.state.voxel[this.normal];
    if (index < low[this.normal] || index > high[this.normal]) return path;
    const isInside = (u, v) =>
      u >= low[axisU] && u <= high[axisU] && v >= low[axisV] && v <= high[axisV] &&
      containsVoxel(structure, this.getVoxel(u, v));
    for (let u = low[axisU] - 1; u <= high[axisU]; u++) {
      for (let v = low[axisV] - 1; v <= high[axisV]; v++) {
        const corners = CELL_CORNERS.map(([du, dv]) => isInside(u + du, v + dv));
        const crossings = EDGE_MIDPOINTS.filter((_, edge) => corners[edge] !== corners[(edge + 1) % 4]);
        crossings.forEach(([du, dv], order) => path[order % 2 ? "lineTo" : "moveTo"](u + du, v + dv));
      }
    }
    return path;
  }
}
