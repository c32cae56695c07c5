// Decodes the embedded data, and reads values at voxels. A voxel is its [x, y, z] indices on the dose grid.

const getElement = (id) => document.getElementById(id);
const clamp = (value, low, high) => Math.min(Math.max(value, low), high);
const data = JSON.parse(getElement("viewer-data").textContent);
const gridBox = [data.sliceIndices.map((indices) => indices[0]), data.sliceIndices.map((indices) => indices.at(-1))];

/** Return the Int32Array of a record from `encode_integers`. */
async function decodeIntegers({ length, base64 }) {
  const text = atob(base64);
  const compressed = new Uint8Array(text.length).map((_, index) => text.charCodeAt(index));
  const stream = new Blob([compressed]).stream().pipeThrough(new DecompressionStream("deflate"));
  const bytes = new Uint8Array(await new Response(stream).arrayBuffer());
  const values = new Int32Array(length);
  for (let index = 0, value = 0; index < length; index++) {
    let zigzag = 0;
    for (let offset = index, shift = 0; offset < bytes.length; offset += length, shift += 8) {
      zigzag |= bytes[offset] << shift;
    }
    values[index] = value += (zigzag >>> 1) ^ -(zigzag & 1);
  }
  return values;
}

for (const record of [data.ct, data.boundaries, data.dvhs, ...data.doses.map((dose) => dose.volume)]) {
  record.values = await decodeIntegers(record);
}
for (const records of [data.structures, data.doses]) records.forEach((record, index) => (record.index = index));

// By axis and grid index: the position among the stored slices, which is fractional between two of them.
const storedPositions = data.sliceIndices.map((indices) => {
  const positions = [];
  indices.forEach((start, position) => {
    const end = indices[position + 1] ?? start + 1;
    for (let index = start; index < end; index++) positions[index] = position + (index - start) / (end - start);
  });
  return positions;
});

const isStored = (voxel) => voxel.every((index, axis) => Number.isInteger(storedPositions[axis][index]));
const clampVoxel = (voxel) => voxel.map((index, axis) => clamp(index, gridBox[0][axis], gridBox[1][axis]));
const formatCoordinate = (index, axis) => (data.originMm[axis] + index * data.spacingMm[axis]).toFixed(1);

/** Return the value of `volume` at `voxel`, interpolated linearly between stored slices. */
function readVolume(volume, voxel, axis = 0, offset = 0) {
  if (axis === 3) return volume.values[offset] * volume.step;
  const position = storedPositions[axis][voxel[axis]];
  const lowerOffset = offset * data.sliceIndices[axis].length + Math.floor(position);
  const lower = readVolume(volume, voxel, axis + 1, lowerOffset);
  const weight = position % 1;
  return weight ? lower + weight * (readVolume(volume, voxel, axis + 1, lowerOffset + 1) - lower) : lower;
}

/** Return whether `structure` contains `voxel`: whether an odd number of its run boundaries are at or before it. */
function containsVoxel(structure, [x, y, z]) {
  const flatIndex = (x * data.shape[1] + y) * data.shape[2] + z;
  let [low, high] = structure.boundaryRange;
  while (low < high) {
    const middle = (low + high) >> 1;
    if (data.boundaries.values[middle] <= flatIndex) low = middle + 1;
    else high = middle;
  }
  return (low - structure.boundaryRange[0]) % 2 === 1;
}

/** Return the percentage of the volume of `structure` that gets at least `data.levelsGy[levelIndex]` in `dose`. */
function readDvh(structure, dose, levelIndex) {
  const curveIndex = structure.index * data.doses.length + dose.index;
  return data.dvhs.values[curveIndex * data.levelsGy.length + levelIndex] * data.dvhs.step;
}

/** Return the stored voxel at which `dose` and `reference` differ most. */
function findLargestDifference(dose, reference) {
  const [first, second] = [dose.volume.values, reference.volume.values];
  let best = 0;
  for (let offset = 1; offset < first.length; offset++) {
    if (Math.abs(first[offset] - second[offset]) > Math.abs(first[best] - second[best])) best = offset;
  }
  const [xs, ys, zs] = data.sliceIndices;
  const row = Math.floor(best / zs.length);
  return [xs[Math.floor(row / ys.length)], ys[row % ys.length], zs[best % zs.length]];
}
