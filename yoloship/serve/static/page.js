import { element } from "./dom.js";

const GOLDEN_ANGLE = 222.49; // hue step that keeps any number of classes apart
const $ = (id) => document.getElementById(id);
const hiddenClasses = new Set();
let key = ""; // kept in memory only
let models = [];
let file = null;
let result = null;
let request = new AbortController();

async function call(path, options = {}) {
  const headers = key ? { Authorization: `Bearer ${key}` } : {};
  const reply = await fetch(path, { ...options, headers });
  $("unlock").hidden = reply.status !== 401;
  if (reply.status === 401) {
    $("key").focus();
    throw new Error(key ? "That is not this server's key." : "");
  }
  const body = await reply.json();
  if (!reply.ok) throw new Error(body.error);
  return body;
}

function showError(error, about = "") {
  const text = error instanceof TypeError ? "The server did not answer." : error?.message;
  $("error").textContent = text ? about + text : "";
  $("error").hidden = !text;
}

async function connect() {
  try {
    models = await call("models");
  } catch (error) {
    return showError(error);
  }
  showError(null);
  $("model").replaceChildren(...models.map(({ name }) => new Option(name, name)));
  await detect();
}

// Asks once at the slider's lowest value. NMS takes boxes best first, so those over any higher
// threshold are the very ones that a request with it would get.
async function detect() {
  const model = models[$("model").selectedIndex];
  $("runs").textContent = model?.runs ?? "";
  if (!file || !model) return;
  request.abort();
  const { signal } = (request = new AbortController());
  const query = new URLSearchParams({ conf: $("conf").min, iou: $("iou").value });
  const path = `models/${encodeURIComponent(model.name)}/detect?${query}`;
  const start = performance.now();
  $("status").textContent = "Detecting…";
  try {
    result = await call(path, { method: "POST", body: file, signal });
    result.milliseconds = Math.round(performance.now() - start);
    showError(null);
  } catch (error) {
    if (signal.aborted) return;
    result = null;
    showError(error, `${file.name}: `);
  }
  draw();
}

function coloured(node, classId) {
  node.style.setProperty("--colour", `hsl(${(classId * GOLDEN_ANGLE) % 360} 100% 67%)`);
  return node;
}

function box({ xyxy: [left, top, right, bottom], score, class_id, name }) {
  const node = element("div", "box", element("span", "", `${name} ${score.toFixed(2)}`));
  const across = (pixels) => `${(100 * pixels) / result.width}%`;
  const down = (pixels) => `${(100 * pixels) / result.height}%`;
  Object.assign(node.style, {
    left: across(left),
    top: down(top),
    width: across(right - left),
    height: down(bottom - top),
  });
  // Labels stay inside the picture.
  node.classList.toggle("at-top", top < 0.05 * result.height);
  node.classList.toggle("at-right", left > 0.85 * result.width);
  return coloured(node, class_id);
}

function row({ score, class_id, name }, drawn) {
  const node = element("li", "", element("span", "name", name), score.toFixed(2));
  node.onmouseenter = () => drawn.classList.add("pointed");
  node.onmouseleave = () => drawn.classList.remove("pointed");
  return coloured(node, class_id);
}

function classSwitch(members) {
  const { class_id, name } = members[0];
  const node = element("button", "", element("span", "name", name), ` ${members.length}`);
  const show = () => node.setAttribute("aria-pressed", !hiddenClasses.has(class_id));
  node.onclick = () => {
    if (!hiddenClasses.delete(class_id)) hiddenClasses.add(class_id);
    show();
    drawBoxes();
  };
  show();
  return coloured(node, class_id);
}

const passing = () =>
  result?.detections.filter(({ score }) => score > $("conf").valueAsNumber) ?? [];

function drawBoxes() {
  const shown = passing().filter(({ class_id }) => !hiddenClasses.has(class_id));
  const boxes = shown.map(box);
  $("found").replaceChildren(...shown.map((found, index) => row(found, boxes[index])));
  $("boxes").replaceChildren(...boxes.reverse()); // the best on top
  if (!result) return $("status").replaceChildren();
  const capped = result.capped && passing().length === result.detections.length;
  const { width, height, milliseconds } = result;
  $("status").replaceChildren(
    element("strong", "", `${shown.length} ${shown.length === 1 ? "object" : "objects"}`),
    capped ? " (the best; there are more)" : "",
    element("span", "quiet", `${file.name}, ${width}×${height}, ${milliseconds}\u00a0ms`),
  );
}

function draw() {
  for (const id of ["conf", "iou"]) $(`${id}-value`).textContent = $(id).valueAsNumber.toFixed(2);
  const byClass = new Map();
  for (const found of passing()) {
    byClass.set(found.class_id, [...(byClass.get(found.class_id) ?? []), found]);
  }
  $("classes").replaceChildren(...[...byClass.values()].map(classSwitch));
  drawBoxes();
}

function open(chosen) {
  if (!chosen) return;
  [file, result] = [chosen, null];
  URL.revokeObjectURL($("picture").src);
  $("picture").src = URL.createObjectURL(file);
  draw();
  detect();
}

function showPicture(shown) {
  $("frame").hidden = !shown;
  $("invitation").hidden = shown;
  $("frame").style.setProperty("--shape", $("picture").naturalWidth / $("picture").naturalHeight);
}

$("picture").onload = () => showPicture(true);
$("picture").onerror = () => showPicture(false);
$("choose").onclick = () => $("file").click();
$("file").onchange = () => {
  open($("file").files[0]);
  $("file").value = ""; // so that the same file can be chosen again
};
$("conf").oninput = $("iou").oninput = draw;
$("iou").onchange = detect;
$("model").onchange = () => {
  hiddenClasses.clear();
  detect();
};
$("unlock").onsubmit = (event) => {
  event.preventDefault();
  key = $("key").value.trim();
  connect();
};
document.onpaste = (event) => open(event.clipboardData.files[0]);
document.ondragover = (event) => {
  event.preventDefault();
  $("stage").classList.add("dragging");
};
document.ondragleave = () => $("stage").classList.remove("dragging");
document.ondrop = (event) => {
  event.preventDefault();
  $("stage").classList.remove("dragging");
  open(event.dataTransfer.files[0]);
};
draw();
connect();
