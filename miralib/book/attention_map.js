// Draws attention_map.py's weights. A token is an index into [views, rows, columns].

const ZOOM = 2; // canvas pixels for each of the frame's, so that the query's frame is thin

function add(parent, tag, properties = {}) {
  return parent.appendChild(Object.assign(document.createElement(tag), properties));
}

function render({ model, el }) {
  const { shape, timed, names, seconds, shades, tint, leastTop, ball, query: first, head: firstHead } = model.get("about");
  const [ages, layers, heads, views, rows, columns, height, width] = shape;
  const cells = rows * columns;
  const tokens = views * cells;
  const [frames, space, time] = ["frames", "space", "time"].map((name) => model.get(name));
  const weight = (buffer, index) => buffer.getUint16(2 * index, true) / 65535;
  const range = (count) => [...Array(count).keys()];
  const percent = (share) => `${(100 * share).toFixed(share < 0.095 ? 1 : 0)}%`;
  const total = (values) => values.reduce((a, b) => a + b, 0);
  const viewOf = (token) => Math.floor(token / cells);
  let query = first;
  let pinned = false;

  const root = add(el, "div", { className: "mira-attention" });
  root.dataset.lmSuppressShortcuts = "true";
  const controls = add(root, "div", { className: "controls" });
  function chooser(name, count, label, value) {
    const select = add(add(controls, "label", { textContent: `${name} ` }), "select", { name });
    select.add(new Option("all", "all"));
    for (const number of range(count)) select.add(new Option(label(number), number));
    select.value = value;
    return () => (select.value === "all" ? range(count) : [Number(select.value)]);
  }
  const chosenLayers = chooser("Layer", layers, (n) => (timed.includes(n) ? `${n}, with time` : n), firstHead[0]);
  const chosenHeads = chooser("Head", heads, (n) => n, firstHead[1]);
  const label = add(controls, "label");
  const hideOwn = add(label, "input", { type: "checkbox", checked: views > 1 });
  label.append(" Leave out its own view");
  const scale = add(controls, "div", { className: "scale" });
  add(scale, "span", { textContent: "A token's share: 0%" });
  const stops = shades.filter((_, n) => n % 15 === 0).map((shade) => `rgb(${shade})`);
  add(scale, "span", { className: "bar" }).style.background = `linear-gradient(to right, ${stops})`;
  const top = add(scale, "span", { className: "top" });
  const status = add(root, "div", { className: "status", role: "status" });
  const grid = add(root, "div", { className: "views", tabIndex: 0 });
  grid.ariaLabel = "Attention. The arrow keys move the token.";
  grid.style.gridTemplateColumns = `7.5em repeat(${views}, minmax(0, 1fr))`;
  for (const textContent of ["", ...names]) add(grid, "div", { textContent });
  const lines = range(ages).map(() => ({
    label: add(grid, "div", { className: "age" }),
    canvases: range(views).map((view) => screen(view)),
  }));

  function screen(view) {
    const canvas = add(grid, "canvas", { width: ZOOM * width, height: ZOOM * height });
    const point = (event) => {
      const box = canvas.getBoundingClientRect();
      const cell = (share, count) => Math.max(0, Math.min(count - 1, Math.floor(share * count)));
      const row = cell((event.clientY - box.top) / box.height, rows);
      return view * cells + row * columns + cell((event.clientX - box.left) / box.width, columns);
    };
    canvas.onpointermove = (event) => {
      if (!pinned && point(event) !== query) draw(point(event));
    };
    canvas.onclick = (event) => {
      pinned = !(pinned && point(event) === query);
      draw(point(event));
    };
    return canvas;
  }

  // The mean of `read(layer, head)` over some layers and the chosen heads.
  function mean(some, read) {
    const values = some.flatMap((layer) => chosenHeads().map((head) => read(layer, head)));
    return total(values) / values.length;
  }

  function paint(canvas, age, view, heat, most) {
    const context = canvas.getContext("2d");
    const image = context.createImageData(canvas.width, canvas.height);
    for (let y = 0; y < canvas.height; y++) {
      for (let x = 0; x < canvas.width; x++) {
        const [down, across] = [Math.floor(y / ZOOM), Math.floor(x / ZOOM)];
        const cell = Math.floor((down * rows) / height) * columns + Math.floor((across * columns) / width);
        const shade = heat && shades[Math.round((255 * heat[view * cells + cell]) / most)];
        const from = 3 * (((age * views + view) * height + down) * width + across);
        const to = 4 * (y * canvas.width + x);
        const grey = (frames.getUint8(from) + frames.getUint8(from + 1) + frames.getUint8(from + 2)) / 3;
        for (let c = 0; c < 3; c++) {
          image.data[to + c] = shade ? (1 - tint) * grey + tint * shade[c] : frames.getUint8(from + c);
        }
        image.data[to + 3] = 255;
      }
    }
    context.putImageData(image, 0, 0);
  }

  // Where the query's attention goes now, and how much of what leaves its view finds the ball.
  function describe(heat, own, row, column) {
    const shares = names.map((name, view) => `${name} ${percent(total(heat.slice(view * cells, (view + 1) * cells)))}`);
    const hint = pinned ? "Click it again to let go." : "Click to hold it.";
    const where = `${names[own]}, row ${row}, column ${column} looks at: ${shares.join(", ")}. ${hint}`;
    const away = total(heat.filter((_, key) => viewOf(key) !== own));
    const targets = ball.tokens.filter((key) => viewOf(key) !== own);
    if (!targets.length || !away) return where;
    const found = percent(total(targets.map((key) => heat[key])) / away);
    const chance = percent(targets.length / (tokens - cells));
    return `${where}\nOf its attention to the other views, ${found} goes to the ${ball.name}. Chance is ${chance}.`;
  }

  function draw(token) {
    query = token;
    const own = viewOf(query);
    const [row, column] = [Math.floor((query % cells) / columns), query % columns];
    const inTime = chosenLayers().filter((layer) => timed.includes(layer));
    const shaded = (view) => !(hideOwn.checked && view === own);
    const heats = range(ages).map((age) =>
      range(tokens).map((key) =>
        mean(chosenLayers(), (layer, head) =>
          weight(space, (((age * layers + layer) * heads + head) * tokens + query) * tokens + key))));
    // One scale for all rows and views.
    const most = Math.max(leastTop / tokens, ...heats.flatMap((heat) => heat.filter((_, key) => shaded(viewOf(key)))));
    top.textContent = `${percent(most)} (an even spread gives ${percent(1 / tokens)})`;
    status.textContent = describe(heats[0], own, row, column);
    lines.forEach(({ label, canvases }, age) => {
      canvases.forEach((canvas, view) => paint(canvas, age, view, shaded(view) && heats[age], most));
      const [wide, tall] = [(ZOOM * width) / columns, (ZOOM * height) / rows];
      const pen = Object.assign(canvases[own].getContext("2d"), { strokeStyle: "white", lineWidth: 2 });
      pen.strokeRect(column * wide + 1, row * tall + 1, wide - 2, tall - 2);

      const past = (layer, head) =>
        weight(time, ((timed.indexOf(layer) * heads + head) * tokens + query) * ages + age);
      const share = inTime.length ? `${percent(mean(inTime, past))} of time attention` : "no time attention";
      label.textContent = `${age ? `${(age * seconds).toFixed(1)} s ago` : "now"}\n${share}`;
    });
  }

  // Left and right go on into the next view.
  grid.onkeydown = (event) => {
    const move = { ArrowLeft: [0, -1], ArrowRight: [0, 1], ArrowUp: [-1, 0], ArrowDown: [1, 0] }[event.key];
    if (!move) return;
    event.preventDefault();
    event.stopPropagation();
    const line = views * columns;
    const row = (Math.floor((query % cells) / columns) + move[0] + rows) % rows;
    const across = (Math.floor(query / cells) * columns + (query % columns) + move[1] + line) % line;
    draw(Math.floor(across / columns) * cells + row * columns + (across % columns));
  };
  controls.onchange = () => draw(query);
  draw(query);
}

export default { render };
