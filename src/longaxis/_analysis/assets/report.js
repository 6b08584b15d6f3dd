const { specs, colorings, rows } = JSON.parse(document.getElementById("charts").textContent);
const selected = (name) => Number(document.querySelector(`select[name=${name}]`)?.value ?? -1);

async function renderFigure(figure) {
  const view = Math.max(selected("view"), 0);
  const spec = structuredClone(specs[figure.id][view] ?? specs[figure.id][0]);
  const points = spec.layer?.find((layer) => layer.name === "points");
  if (points) {
    const coloring = colorings[selected("color")];
    const overlay = figure.id === "map" ? coloring?.overlays[view] : undefined;
    Object.assign(points.encoding, coloring?.encoding);
    spec.datasets = structuredClone({ rows, ellipses: overlay?.ellipses ?? [] });
    spec.title.subtitle.push(...(overlay?.notes ?? []));
  }
  figure.embedded?.finalize();
  figure.embedded = await vegaEmbed(figure, spec, { renderer: "svg", actions: false });
}

async function renderFigures(selector) {
  delete document.body.dataset.rendered;
  await Promise.all([...document.querySelectorAll(selector)].map(renderFigure));
  document.body.dataset.rendered = "true";
}

for (const control of document.querySelectorAll("select")) {
  control.addEventListener("change", () => {
    for (const other of document.getElementsByName(control.name)) other.value = control.value;
    renderFigures("#circle, #categories, #map, #biplot, #distances");
  });
}
renderFigures("figure");
