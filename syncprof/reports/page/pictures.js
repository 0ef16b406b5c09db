// The flame graph and the roofline. Both lead to source lines through data-line.

function drawFlame(holder, frames, zoom = -1) {
  const ROW = 20, totals = frames.map((frame) => frame[3]), children = new Map();
  frames.forEach(([parent], at) => children.set(parent, [...(children.get(parent) || []), at]));
  for (let at = frames.length - 1; at >= 0; at--) if (frames[at][0] >= 0) totals[frames[at][0]] += totals[at];
  const whole = zoom < 0 ? (children.get(-1) || []).reduce((sum, at) => sum + totals[at], 0) : totals[zoom];
  let deepest = 0;
  holder.replaceChildren();
  function bar(at, left, width, depth) {
    const label = at < 0 ? "all" : frames[at][1], button = add(holder, "button", label);
    button.title = `${label}: ${duration(at < 0 ? whole : totals[at])}`;
    Object.assign(button.style, { left: `${100 * left}%`, width: `${100 * width}%`, top: `${ROW * depth}px` });
    if (at === zoom && at >= 0 && frames[at][2]) button.dataset.line = frames[at][2];
    else button.addEventListener("click", () => drawFlame(holder, frames, at));
    deepest = Math.max(deepest, depth);
  }
  function below(parent, left, depth) {
    for (const at of (children.get(parent) || []).sort((a, b) => totals[b] - totals[a])) {
      const width = totals[at] / whole;
      if (width > 0.002) bar(at, left, width, depth), below(at, left, depth + 1);
      left += width;
    }
  }
  const path = [zoom];
  while (path[0] >= 0) path.unshift(frames[path[0]][0]);
  path.forEach((at, depth) => bar(at, 0, 1, depth));
  below(zoom, 0, path.length);
  holder.style.height = `${ROW * (deepest + 1)}px`;
}

function drawRoofline(svg, { peaks, points }) {
  const LEFT = 84, RIGHT = 550, TOP = 12, BOTTOM = 168, { bytes, ...roofs } = peaks;
  const rates = [...points.map((point) => point[1]), ...Object.values(roofs)].map(Math.log10);
  const [low, high] = [Math.floor(Math.min(...rates) - 0.2), Math.ceil(Math.max(...rates))];
  const x = (intensity) => LEFT + (RIGHT - LEFT) * Math.min(Math.max((Math.log10(intensity) + 1) / 5, 0), 1);
  const y = (rate) => BOTTOM - (BOTTOM - TOP) * Math.max((Math.log10(rate) - low) / (high - low), 0);
  function shape(tag, attributes, text, parent = svg) {
    const element = parent.appendChild(document.createElementNS(svg.namespaceURI, tag));
    for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
    if (text) element.textContent = text;
    return element;
  }
  for (let power = low; power <= high; power++) shape("text", { x: 0, y: y(10 ** power) + 4 }, `${+(10 ** (power - 12)).toPrecision(1)} TFLOP/s`);
  for (const intensity of [1, 10, 100, 1000]) shape("text", { x: x(intensity), y: 182 }, String(intensity));
  shape("text", { x: 270, y: 197 }, "operations a byte");
  shape("path", { d: `M${LEFT} ${TOP}V${BOTTOM}H${RIGHT}`, class: "axis" });
  for (const [name, peak] of bytes ? Object.entries(roofs) : []) {
    const start = Math.max(0.1, 10 ** low / bytes);
    shape("path", { d: `M${x(start)} ${y(start * bytes)}L${x(peak / bytes)} ${y(peak)}H${RIGHT}` });
    shape("text", { x: RIGHT - 36, y: y(peak) - 2 }, name);
  }
  for (const [intensity, rate, share, line, where] of points) {
    const dot = shape("circle", { cx: x(intensity), cy: y(rate), r: 3 + 12 * Math.sqrt(share), "data-line": line });
    shape("title", {}, `${where}: ${(rate / 1e12).toPrecision(3)} TFLOP/s`, dot);
  }
}
