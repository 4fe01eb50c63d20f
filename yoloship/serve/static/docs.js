import { element } from "./dom.js";

// Descriptions mark code with backticks.
const prose = (text = "") =>
  text.split("`").map((part, index) => (index % 2 ? element("code", "", part) : part));

function parameterRow({ name, description, schema, in: place }) {
  const kind = "default" in schema ? `${schema.type}, default ${schema.default}` : schema.type;
  return element(
    "tr",
    "",
    element("td", "", element("code", "", name)),
    element("td", "quiet", kind),
    element("td", "", ...prose(description ?? `In the ${place}.`)),
  );
}

function message(title, { description, content }) {
  const example = content?.["application/json"]?.example;
  const parts = [element("p", "", element("strong", "", `${title} `), ...prose(description))];
  return example ? [...parts, element("pre", "", JSON.stringify(example, null, 2))] : parts;
}

function route(path, method, { description, parameters = [], requestBody, responses }) {
  return element(
    "details",
    "",
    element(
      "summary",
      "",
      element("code", "", `${method.toUpperCase()} ${path}`),
      element("span", "quiet", ...prose(description)),
    ),
    element("table", "", ...parameters.map(parameterRow)),
    ...(requestBody ? message("Body", requestBody) : []),
    ...Object.entries(responses).flatMap(([status, reply]) => message(status, reply)),
  );
}

const { paths } = await (await fetch("openapi.json")).json();
document.getElementById("example").textContent =
  `curl --data-binary @photo.jpg "${new URL("detect?conf=0.4", location)}"`;
for (const [path, operations] of Object.entries(paths)) {
  for (const [method, operation] of Object.entries(operations)) {
    document.querySelector("main").append(route(path, method, operation));
  }
}
