// Choosing lines and syncs, the time switch and the theme.

const data = JSON.parse(document.getElementById("data").textContent);
const all = (selector) => [...document.querySelectorAll(selector)];
const charts = [];
const redraw = () => charts.forEach((draw) => draw());
let lit = new Set();

function add(parent, tag, text, className) {
  const element = parent.appendChild(document.createElement(tag));
  if (text !== undefined) element.textContent = text;
  if (className) element.className = className;
  return element;
}

function addTable(parent, headers, rows) {
  if (!rows.length) return;
  const table = add(parent, "table");
  for (const cells of headers ? [headers, ...rows] : rows) {
    const row = add(table, "tr");
    cells.forEach((cell, column) => add(row, cells === headers ? "th" : "td", cell, column ? "" : "left"));
  }
}

function choose(id, syncRow) {
  all(".chosen, .cause").forEach((row) => row.classList.remove("chosen", "cause"));
  all(".tag.share").forEach((tag) => tag.remove());
  const line = data.lines[id], causes = syncRow ? data.syncs[syncRow.dataset.sync] : line?.causes || {};
  lit = new Set([id, ...Object.keys(causes)].filter(Boolean));
  for (const [cause, share] of Object.entries(causes)) {
    const row = document.getElementById(cause);
    if (!row || cause === id) continue;
    row.classList.add("cause");
    row.classList.remove("cold");
    row.closest("details").open = true;
    add(row.lastElementChild, "span", share + " of the wait", "tag share");
  }
  syncRow?.classList.add("chosen");
  if (line) {
    const row = document.getElementById(id), detail = document.getElementById("detail");
    row.classList.add("chosen");
    row.classList.remove("cold");
    row.closest("details").open = true;
    detail.replaceChildren();
    add(detail, "h2", line.where);
    addTable(detail, null, line.figures);
    addTable(detail, ["Kernel", "Count", "Time"], line.kernels);
    line.notes.forEach((note) => add(detail, "p", note, "quiet"));
  }
  redraw();
}

function activate(element) {
  choose(element.dataset.line, element.dataset.sync === undefined ? null : element);
  const row = document.getElementById(element.dataset.line);
  if (row && row !== element) row.scrollIntoView({ block: "center" });
  if (row && element.tagName === "A") row.focus({ preventScroll: true });
}

document.addEventListener("click", (event) => {
  const element = event.target.closest("[data-line]");
  if (!element) return;
  event.preventDefault();
  activate(element);
});

document.addEventListener("keydown", (event) => {
  if (event.key === "Escape") return choose("");
  if (!event.target.matches("tr[tabindex]")) return;
  const step = { ArrowDown: 1, ArrowUp: -1 }[event.key];
  if (!step && event.key !== "Enter" && event.key !== " ") return;
  event.preventDefault();
  const rows = [...event.target.parentElement.querySelectorAll("tr[tabindex]:not(.cold)")];
  if (step) rows[rows.indexOf(event.target) + step]?.focus();
  else activate(event.target);
});

for (const button of all("button[data-time]")) {
  button.addEventListener("click", () => {
    document.body.dataset.time = button.dataset.time;
    all("button[data-time]").forEach((other) => other.setAttribute("aria-pressed", other === button));
  });
}

for (const button of all("button.unfold")) {
  button.addEventListener("click", () => {
    button.parentElement.querySelectorAll(".cold").forEach((row) => row.classList.remove("cold"));
    button.remove();
  });
}

for (const button of all("button[data-flame]")) {
  button.addEventListener("click", () => {
    all("button[data-flame]").forEach((other) => other.setAttribute("aria-pressed", other === button));
    drawFlame(document.getElementById("flame"), data.flames[button.dataset.flame]);
  });
}
all("button[data-flame]")[0]?.click();
if (data.roofline.points.length) drawRoofline(document.getElementById("roofline"), data.roofline);

function setDark(isDark) {
  document.documentElement.classList.toggle("dark", isDark);
  redraw();
}
const prefersDark = matchMedia("(prefers-color-scheme: dark)");
prefersDark.addEventListener("change", () => setDark(prefersDark.matches));
document.getElementById("theme").addEventListener("click", () => setDark(!document.documentElement.classList.contains("dark")));

if (data.timelines.length) charts.push(makeTimeline(document.getElementById("timeline"), data.timelines, choose, (id) => lit.has(id)));
if (document.getElementById("steps")) charts.push(makeSteps(document.getElementById("steps"), data.steps));
if (data.activities.length) charts.push(makeActivities(document.getElementById("activities"), data.activities));
if (data.spread) charts.push(makeSpread(document.getElementById("spread"), data.spread));
addEventListener("resize", redraw);
setDark(prefersDark.matches);
