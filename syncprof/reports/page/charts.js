"use strict";
// The timeline and the chart of steps.

const colour = (name) => getComputedStyle(document.documentElement).getPropertyValue("--" + name);

function duration(seconds) {
  const [scale, unit] = seconds >= 1 ? [1, "s"] : seconds >= 1e-3 ? [1e3, "ms"] : [1e6, "µs"];
  return `${Number((seconds * scale).toPrecision(4))} ${unit}`;
}

function roundStep(rough) {
  const power = 10 ** Math.floor(Math.log10(rough));
  return [1, 2, 5, 10].find((factor) => factor * power >= rough) * power;
}

function freshContext(canvas, height) {
  canvas.style.height = height + "px";
  canvas.width = canvas.clientWidth * devicePixelRatio;
  canvas.height = height * devicePixelRatio;
  const context = canvas.getContext("2d");
  context.scale(devicePixelRatio, devicePixelRatio);
  context.font = "11px system-ui, sans-serif";
  context.textBaseline = "middle";
  return context;
}

function makeTimeline(canvas, timelines, onChoose, isLit) {
  const LEFT = 118, TOP = 22, ROW = 24;
  const pointed = document.getElementById("pointed");
  let timeline, total, slices, from, span, drag = null;
  function select(index) {
    timeline = timelines[index];
    total = Math.max(timeline.length_us, 1);
    slices = timeline.slices.filter(([lane]) => timeline.lanes[lane]);
    from = 0;
    span = total;
    document.getElementById("timeline-title").textContent = timeline.title;
  }
  select(0);
  const width = () => canvas.clientWidth - LEFT;
  const xOf = (time) => LEFT + ((time - from) / span) * width();

  function draw() {
    const context = freshContext(canvas, TOP + ROW * timeline.lanes.length);
    const fills = { path: colour("path"), host: colour("host"), wait: colour("wait"), gpu: colour("gpu") };
    const ink = colour("ink"), step = roundStep((span * 110) / Math.max(width(), 110));
    for (let time = Math.ceil(from / step) * step; time <= from + span; time += step) {
      context.fillStyle = colour("rule");
      context.fillRect(xOf(time), 4, 1, canvas.clientHeight);
      context.fillStyle = colour("quiet");
      if (xOf(time) < canvas.clientWidth - 44) context.fillText(time ? duration(time / 1e6) : "0", xOf(time) + 4, 10);
    }
    timeline.lanes.forEach(([kind, name], lane) => {
      const y = TOP + lane * ROW, [thread, depth] = name.split(".");
      const hostName = depth !== "0" ? "" : thread === "0" ? "CPU" : "Thread " + thread;
      context.fillStyle = colour("quiet");
      context.fillText(kind === "host" ? hostName : name, 0, y + ROW / 2, LEFT - 8);
      context.fillStyle = colour("idle");
      if (kind === "gpu") context.fillRect(LEFT, y + 2, width(), ROW - 4);
    });
    for (const [lane, start, length, label, place] of slices) {
      const left = Math.max(xOf(start), LEFT), right = Math.min(xOf(start + length), LEFT + width());
      if (right < left) continue;
      const kind = timeline.lanes[lane][0], y = TOP + lane * ROW + 2;
      const size = Math.max(right - left - (right - left > 4), 0.6);
      context.fillStyle = fills[kind];
      context.fillRect(left, y, size, ROW - 4);
      if (size > 3 && isLit(timeline.places[place]?.[0])) {
        context.strokeStyle = ink;
        context.strokeRect(left + 0.5, y + 0.5, size - 1, ROW - 5);
      }
      if (size > 34) {
        const origin = kind === "gpu" && timeline.places[place] ? "  from " + timeline.places[place][1] : "";
        context.save();
        context.beginPath();
        context.rect(left, y, size - 3, ROW);
        context.clip();
        context.fillStyle = kind === "wait" ? "#2a1a00" : "#fff";
        context.fillText(timeline.labels[label] + origin, left + 5, y + ROW / 2 - 2);
        context.restore();
      }
    }
    canvas.dataset.span = span;
  }

  function show(start, length) {
    span = Math.min(Math.max(length, 2), total);
    from = Math.min(Math.max(start, 0), total - span);
    draw();
  }
  const zoom = (factor, around = 0.5) => show(from + span * around * (1 - factor), span * factor);

  function sliceAt(event) {
    const row = Math.floor((event.offsetY - TOP) / ROW), x = event.offsetX;
    return slices.find(([lane, start, length]) => lane === row && xOf(start) - 1 <= x && x <= xOf(start + length) + 1);
  }

  canvas.addEventListener("wheel", (event) => {
    if (!event.ctrlKey && !event.metaKey && document.activeElement !== canvas) return;
    event.preventDefault();
    zoom(event.deltaY > 0 ? 1.25 : 0.8, Math.max(event.offsetX - LEFT, 0) / width());
  }, { passive: false });
  canvas.addEventListener("pointerdown", (event) => {
    drag = { x: event.clientX, from };
    canvas.setPointerCapture(event.pointerId);
  });
  canvas.addEventListener("pointermove", (event) => {
    if (drag) return show(drag.from - ((event.clientX - drag.x) / width()) * span, span);
    const slice = sliceAt(event);
    if (!slice) return;
    const parts = [timeline.labels[slice[3]], duration(slice[2] / 1e6), timeline.places[slice[4]]?.[1]];
    pointed.textContent = [...new Set(parts)].filter(Boolean).join(" · ");
  });
  canvas.addEventListener("pointerup", (event) => {
    const line = drag && Math.abs(event.clientX - drag.x) < 4 && timeline.places[sliceAt(event)?.[4]]?.[0];
    drag = null;
    if (line) onChoose(line);
  });
  const keys = {
    "+": () => zoom(0.5), "=": () => zoom(0.5), "-": () => zoom(2), "0": () => show(0, total),
    ArrowLeft: () => show(from - span / 5, span), ArrowRight: () => show(from + span / 5, span),
  };
  canvas.addEventListener("keydown", (event) => {
    if (!keys[event.key] || event.ctrlKey || event.metaKey) return;
    event.preventDefault();
    keys[event.key]();
  });
  for (const [id, key] of [["zoom-in", "+"], ["zoom-out", "-"], ["zoom-reset", "0"]]) {
    document.getElementById(id).addEventListener("click", keys[key]);
  }
  const stepButtons = document.querySelectorAll("[data-timeline]");
  for (const button of stepButtons) {
    button.addEventListener("click", () => {
      for (const other of stepButtons) other.setAttribute("aria-pressed", other === button);
      select(button.dataset.timeline);
      draw();
    });
  }
  return draw;
}

function makeSteps(canvas, steps) {
  const LEFT = 56, TOP = 10, HEIGHT = 120;
  // Warm-up can be a thousand times a step, so it is cut off at the top.
  const steady = steps.some((step) => !step[4]) ? steps.filter((step) => !step[4]) : steps;
  const most = 1.15 * Math.max(1e-6, ...steady.map(([, wall, , gpu]) => Math.max(wall, gpu || 0)));
  const yOf = (seconds) => TOP + HEIGHT * (1 - Math.min(seconds / most, 1));
  return function draw() {
    const context = freshContext(canvas, TOP + HEIGHT + 20), slot = (canvas.clientWidth - LEFT) / steps.length;
    for (let value = 0; value <= most; value += roundStep(most / 4)) {
      context.fillStyle = colour("rule");
      context.fillRect(LEFT, yOf(value), canvas.clientWidth, 1);
      context.fillStyle = colour("quiet");
      context.fillText(value ? duration(value) : "0", 0, yOf(value));
    }
    const [host, wait, gpuFill, quiet] = ["host", "wait", "gpu", "quiet"].map(colour);
    steps.forEach(([index, wall, blocked, gpu, isWarmUp], position) => {
      const x = LEFT + position * slot, size = Math.min(slot * (gpu === null ? 0.8 : 0.5), 48);
      context.globalAlpha = isWarmUp ? 0.45 : 1;
      context.fillStyle = wait;
      context.fillRect(x, yOf(wall), size, yOf(wall - (blocked || 0)) - yOf(wall));
      context.fillStyle = host;
      context.fillRect(x, yOf(wall - (blocked || 0)), size, yOf(0) - yOf(wall - (blocked || 0)));
      context.fillStyle = gpuFill;
      if (gpu) context.fillRect(x + size, yOf(gpu), size * 0.55, yOf(0) - yOf(gpu));
      context.globalAlpha = 1;
      context.fillStyle = quiet;
      if (position % Math.ceil(60 / slot) === 0) context.fillText(index, x, TOP + HEIGHT + 12);
    });
  };
}
