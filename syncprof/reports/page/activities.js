// The activities along the run, and the spread of the main one's times.

const ACTIVITY_COLOURS = {
  train: "gpu",
  request: "gpu",
  inference: "gpu",
  decode: "host",
  evaluation: "path",
  prefill: "path",
  rollout: "host",
  checkpoint: "wait",
  idle: "rule",
};
const activityColour = (kind) => colour(Object.hasOwn(ACTIVITY_COLOURS, kind) ? ACTIVITY_COLOURS[kind] : "quiet");

function makeActivities(canvas, activities) {
  const HEIGHT = 48;
  return function draw() {
    const context = freshContext(canvas, HEIGHT);
    const parts = activities[0].shares.length;
    const width = canvas.clientWidth / parts;
    const filled = new Array(parts).fill(0);
    for (const { kind, shares } of activities) {
      context.fillStyle = activityColour(kind);
      shares.forEach((share, part) => {
        filled[part] += share;
        context.fillRect(part * width, HEIGHT * (1 - filled[part]), width + 0.5, HEIGHT * share);
      });
    }
    for (const key of document.querySelectorAll("[data-activity]")) {
      key.style.background = activityColour(key.dataset.activity);
    }
  };
}

function makeSpread(canvas, { bars, marks }) {
  const TOP = 44;
  const HEIGHT = 86;
  const MARGIN = 36;
  const shortest = Math.max(bars[0][0], 1e-9) / 1.05;
  const longest = Math.max(bars.at(-1)[0], 1e-9) * 1.05;
  const tallest = Math.max(...bars.map(([, count]) => count));
  return function draw() {
    const context = freshContext(canvas, TOP + HEIGHT + 20);
    const width = canvas.clientWidth - 2 * MARGIN;
    // The scale is logarithmic, so that one stall does not squeeze all the rest.
    const xOf = (seconds) => MARGIN + (width * Math.log(seconds / shortest)) / Math.log(longest / shortest);
    const barWidth = Math.max(width / 70, 2);
    context.fillStyle = colour("host");
    for (const [seconds, count] of bars) {
      const height = Math.max((HEIGHT * count) / tallest, 2);
      context.fillRect(xOf(seconds) - barWidth / 2, TOP + HEIGHT - height, barWidth, height);
    }
    context.fillStyle = colour("quiet");
    context.textAlign = "center";
    marks.forEach(([name, seconds], row) => {
      const y = 8 + 12 * row;
      context.fillText(`${name} ${duration(seconds)}`, xOf(seconds), y);
      context.fillRect(xOf(seconds), TOP - 4, 1, HEIGHT + 4);
    });
    for (const seconds of [shortest, Math.sqrt(shortest * longest), longest]) {
      context.fillText(duration(seconds), xOf(seconds), TOP + HEIGHT + 12);
    }
  };
}
