// The player's page. `mount` knows nothing of Jupyter; controller.py lists the messages.

// Every message to the kernel makes JupyterLab redraw its busy signs, so acks are grouped.
const ACK_EVERY = 3; // frames; half of the pump's window
const BACKLOG = 8; // frames kept by a hidden view while another view keeps the game going
const RATE_SPAN = 1000; // ms over which the frame rate is measured
const PAD_EVERY = 16; // ms between two looks at the gamepads
const TILT = 0.4; // of a stick, from which it counts as a key
// A standard gamepad's buttons, by number, and its left stick's axes, as places on the keyboard.
const [UP, LEFT, DOWN, RIGHT] = Object.entries({ W: "Up", A: "Left", S: "Down", D: "Right" }).map(
  ([letter, arrow]) => [`Key${letter}`, `Arrow${arrow}`],
);
const PAD_BUTTONS = {
  0: ["Space"], 1: ["ShiftLeft"], 2: ["KeyC"], 4: ["KeyQ"], 5: ["KeyE"], 6: ["KeyS"], 7: ["KeyW"],
  12: UP, 13: DOWN, 14: LEFT, 15: RIGHT,
};
const PAD_AXES = [[LEFT, RIGHT], [UP, DOWN]];

function padCodes(pad) {
  const buttons = Object.entries(PAD_BUTTONS).filter(([number]) => pad.buttons[number]?.pressed);
  const tilted = ([less, more], axis) =>
    pad.axes[axis] < -TILT ? less : pad.axes[axis] > TILT ? more : [];
  return [...buttons.flatMap(([, codes]) => codes), ...PAD_AXES.flatMap(tilted)];
}

export function add(parent, tag, className = "", text = "") {
  const node = Object.assign(document.createElement(tag), { className, textContent: text });
  return parent.appendChild(node);
}

export function addButton(parent, text, title, onclick) {
  return Object.assign(add(parent, "button", "", text), { type: "button", title, onclick });
}

const paintAs = (node, car) => node.style.setProperty("--car", `rgb(${car.colour.join(" ")})`);

/**
 * Build a player in `el`. Give the controller's messages to `receive`. `end` says why no more will
 * come, and `close` undoes it all.
 */
export function mount(el, send) {
  const listeners = new AbortController();
  const on = (target, type, handler) =>
    target.addEventListener(type, handler, { signal: listeners.signal });

  let state = null;
  let boards = []; // the model's views, then the simulator's
  let seats = [];
  let caps = [];
  let index = 0;

  // ---- Layout

  const root = add(el, "div", "mira-player");
  root.tabIndex = 0;
  root.role = "application";
  root.ariaLabel = "MIRA player. P plays and pauses, Escape pauses and leaves.";
  root.dataset.lmSuppressShortcuts = "true"; // or JupyterLab would insert a cell on A

  const bar = add(root, "div", "mira-bar");
  const seatRow = add(bar, "div", "mira-seats");
  const actions = add(bar, "div", "mira-actions");
  const togglePlay = () => (state?.playing ? send({ type: "pause" }) : play());
  const choose = (car) => send({ type: "car", car });
  const playButton = addButton(actions, "Play", "Play or pause (P)", togglePlay);
  playButton.className = "mira-play";
  const resetButton = addButton(actions, "Reset", "Go back to the opening", () => send({ type: "reset" }));
  const compareButton = addButton(
    actions,
    "Simulator",
    "Show the real simulator beside the model, on the same keys. This restarts the match.",
    () => send({ type: "compare", on: !state?.compare }),
  );
  const saveButton = addButton(actions, "Save mp4", "", ({ detail: clicks }) => {
    if (clicks > 1 || state === null) return;
    state.saving = true; // at once: a busy kernel would queue another click
    update();
    send({ type: "save" });
  });

  // Above the picture, where a low window shows them too.
  const messages = add(root, "div", "mira-messages");
  const hint = add(messages, "div", "mira-hint");
  const notice = add(messages, "div", "mira-notice");
  notice.role = "status";
  const error = add(root, "pre", "mira-error");
  error.role = "alert";

  const stage = add(root, "div", "mira-stage");
  const boardRow = add(stage, "div", "mira-boards");
  const banner = add(stage, "div", "mira-banner", "Waiting for the model…");

  const foot = add(root, "div", "mira-foot");
  const keyRow = add(foot, "div", "mira-keys");
  const meters = add(foot, "div", "mira-meters");
  const rate = add(meters, "div", "mira-fps");
  const clock = add(meters, "div", "mira-clock");

  function addBoard(title) {
    const node = add(boardRow, "div", "mira-board");
    node.style.setProperty("--columns", state.columns);
    add(node, "div", "mira-title", title);
    const views = state.cars.map((car, number) => {
      const view = add(node, "div", "mira-view");
      const canvas = add(view, "canvas");
      [canvas.height, canvas.width] = state.size;
      const label = add(view, "div", "mira-label", car.name);
      return { view, canvas, driver: add(label, "span"), number };
    });
    return { node, views };
  }

  function addCaps() {
    caps = state.keys.map((key) => {
      const node = add(keyRow, "div", "mira-key");
      node.dataset.key = key.name;
      const cap = add(node, "kbd", "", key.cap);
      add(node, "span", "", key.does);
      return { key, node, cap };
    });
    // Where the browser tells, print each cap as the reader's keyboard has it: Z for W on AZERTY.
    navigator.keyboard?.getLayoutMap().then(
      (layout) => {
        for (const { key, cap } of caps) {
          const letter = key.cap.length === 1 && layout.get(key.codes[0]);
          if (letter) cap.textContent = letter.toUpperCase();
        }
      },
      () => {}, // refused inside an iframe
    );
  }

  function build() {
    addCaps();
    root.dataset.game = state.game ?? "";
    const shared = "taken" in state;
    saveButton.hidden = shared || Boolean(state.local); // a page by itself has no Python behind it
    resetButton.hidden = shared && !state.teacher;
    compareButton.hidden = saveButton.hidden || state.game === null;
    add(seatRow, "span", "", "Play as");
    seats = state.cars.map((car, number) => {
      const title = `Take this seat (${number + 1})`;
      const button = addButton(seatRow, car.name, title, () => choose(number));
      button.className = "mira-seat";
      return [number, button];
    });
    seats.push([null, addButton(seatRow, "Watch", "Take no seat (0)", () => choose(null))]);
    saveButton.title = `Save the last ${state.recorded_seconds} seconds beside the notebook`;
    boards = [addBoard("World model"), addBoard("Simulator, on the same keys")];
  }

  function bannerText() {
    if (state.saving || (state.error && !state.playing)) return "";
    if (state.warming) return "Warming up…";
    if (!state.playing) return index === 0 ? "Click to play" : "Paused. Click to go on";
    return state.car !== null && !focused() ? "Click to take the keys" : "";
  }

  function update() {
    if (state === null) return;
    if (boards.length === 0) build();
    root.dataset.status = state.warming ? "warming" : state.playing ? "playing" : "paused";
    root.classList.toggle("mira-compare", state.compare);
    root.classList.toggle("mira-watching", state.car === null);
    if (state.car === null) root.style.removeProperty("--car");
    else paintAs(root, state.cars[state.car]);
    const others = (number) => number !== state.car && (state.taken ?? []).includes(number);
    for (const [number, button] of seats) {
      button.ariaPressed = number === state.car;
      button.disabled = others(number);
      if (number !== null) paintAs(button, state.cars[number]);
    }
    saveButton.disabled = Boolean(state.saving);
    for (const { view, driver, number } of boards.flatMap((board) => board.views)) {
      paintAs(view, state.cars[number]);
      view.classList.toggle("mira-driven", number === state.car);
      const rest = state.players?.includes(number) ? "guest" : state.compare ? "bot" : "model";
      driver.textContent = number === state.car ? "you" : rest;
    }
    playButton.textContent = state.playing ? "Pause" : "Play";
    compareButton.ariaPressed = state.compare;
    banner.textContent = bannerText();
    hint.textContent = state.hint;
    notice.textContent = state.notice;
    error.textContent = state.error;
    if (!state.playing || state.warming) {
      span = null;
      rate.textContent = "– fps";
    }
  }

  // ---- Keys

  const down = new Set(); // on the keyboard, as codes
  const touched = new Map(); // the name of the key under each finger, if any
  let padded = []; // on the gamepads, as codes
  const bound = (code) => caps.some(({ key }) => key.codes.includes(code));
  const focused = () => document.hasFocus() && root.matches(":focus-within");

  function sendKeys() {
    const [codes, names] = [[...down, ...padded], [...touched.values()]];
    const held = (state?.keys ?? []).filter(
      (key) => names.includes(key.name) || key.codes.some((code) => codes.includes(code)),
    );
    for (const { key, node } of caps) node.classList.toggle("mira-down", held.includes(key));
    send({ type: "keys", down: held.map((key) => key.name) });
  }

  function play() {
    root.scrollIntoView({ block: "nearest" });
    sendKeys(); // the controller lets go of them when a view falls silent
    send({ type: "play" });
  }

  function releaseKeys() {
    if (down.size + touched.size + padded.length === 0) return;
    down.clear();
    touched.clear();
    padded = [];
    sendKeys();
  }

  on(root, "keydown", (event) => {
    event.stopPropagation();
    // The browser's own shortcuts stay. macOS sends no keyup while Cmd is down.
    if (event.ctrlKey || event.metaKey || event.altKey) return releaseKeys();
    if (bound(event.code)) {
      event.preventDefault();
      if (down.has(event.code)) return;
      down.add(event.code);
      sendKeys();
    } else if (event.repeat) {
      return;
    } else if (event.code === "KeyP") {
      togglePlay();
    } else if (/^Digit\d$/.test(event.code)) {
      const number = Number(event.code.at(-1));
      if (number < seats.length) choose(number === 0 ? null : number - 1);
    } else if (event.code === "Escape") {
      if (state?.playing) send({ type: "pause" }); // or the next keys of play would edit the notebook
      root.parentElement.closest("[tabindex]")?.focus({ preventScroll: true });
      root.blur();
    }
  });
  on(root, "keyup", (event) => {
    event.stopPropagation();
    if (bound(event.code)) event.preventDefault();
    if (down.delete(event.code)) sendKeys();
  });
  on(root, "focusout", (event) => {
    if (root.contains(event.relatedTarget)) return;
    releaseKeys();
    setTimeout(update); // by then the focus has moved
  });
  on(root, "focusin", update);
  on(root, "contextmenu", releaseKeys); // a menu swallows the keyup
  for (const part of [bar, stage, foot]) {
    on(part, "mousedown", (event) => {
      // Shift is a game's key, and with a click JupyterLab would select cells.
      event.stopPropagation();
      event.preventDefault();
      root.focus({ preventScroll: true });
    });
  }
  on(stage, "click", () => state?.playing || play());

  // A finger presses the cap that is under it, and may slide to another.
  function touch(event) {
    const cap = document.elementFromPoint(event.clientX, event.clientY)?.closest(".mira-key");
    const name = keyRow.contains(cap ?? null) ? cap.dataset.key : null;
    if (touched.get(event.pointerId) === name) return;
    touched.set(event.pointerId, name);
    sendKeys();
  }
  on(keyRow, "pointerdown", (event) => {
    root.focus({ preventScroll: true });
    keyRow.setPointerCapture(event.pointerId);
    touch(event);
  });
  on(keyRow, "pointermove", (event) => touched.has(event.pointerId) && touch(event));
  on(keyRow, "lostpointercapture", (event) => touched.delete(event.pointerId) && sendKeys());
  on(keyRow, "contextmenu", (event) => {
    event.preventDefault(); // a long press would open it
    event.stopPropagation();
  });

  const padTimer = setInterval(() => {
    if (!state?.playing || !focused()) return;
    const codes = (navigator.getGamepads?.() ?? []).filter(Boolean).flatMap(padCodes);
    if (String(codes) === String(padded)) return;
    padded = codes;
    sendKeys();
  }, PAD_EVERY);

  // ---- Frames
  // A frame is acknowledged once it is on the screen. A hidden tab runs no animation frames and
  // a view out of sight draws nothing, so the game stops when nobody can see it.

  const backlog = [];
  let span = null; // when the rate's measurement began, and the frames drawn since
  let visible = false;
  let drawing = false;

  function draw(message, picture) {
    const [height, width] = state.size;
    const { columns } = state;
    boards.slice(0, picture.width / (columns * width)).forEach((board, side) => {
      for (const { canvas, number } of board.views) {
        const x = (columns * side + (number % columns)) * width;
        const y = Math.floor(number / columns) * height;
        canvas.getContext("2d", { alpha: false }).drawImage(picture, -x, -y);
      }
    });
    for (const { key, node } of caps) {
      node.classList.toggle("mira-applied", message.keys.includes(key.name));
    }
    root.dataset.frame = index = message.index;
    const length = state.minutes ? ` of ${60 * state.minutes}` : "";
    const elapsed = `${Math.floor(index / state.fps)}${length} s`;
    if (clock.textContent !== elapsed) clock.textContent = elapsed;
    if (message.number === null) return update();
    if (message.number % ACK_EVERY === 0) send({ type: "ack", number: message.number });
    const now = performance.now();
    if (!state.playing) return;
    if (span !== null) {
      span.frames += 1;
      if (now - span.began < RATE_SPAN) return;
      rate.textContent = `${Math.round((1000 * span.frames) / (now - span.began))} fps`;
    }
    span = { began: now, frames: 0 };
  }

  async function drain() {
    if (drawing) return;
    drawing = true;
    try {
      while (visible && backlog.length > 0) {
        const { message, decoded } = backlog.shift();
        const picture = await decoded;
        await new Promise(requestAnimationFrame);
        if (state !== null) draw(message, picture);
        picture.close();
      }
    } finally {
      drawing = false;
    }
  }

  const sight = new IntersectionObserver((entries) => {
    visible = entries.at(-1).isIntersecting;
    drain();
  });
  sight.observe(stage);

  /** A frame's `image` is a JPEG's bytes, or ImageData. */
  function receive(message, image) {
    if (message.type === "state") {
      state = message;
      update();
    } else if (state !== null) {
      // Decoding starts now, not when the frame's turn comes, so that a busy page can catch up.
      const source = image instanceof ImageData ? image : new Blob([image], { type: "image/jpeg" });
      const decoded = createImageBitmap(source);
      if (backlog.push({ message, decoded }) > BACKLOG) {
        backlog.shift().decoded.then((picture) => picture.close());
      }
      drain();
    }
  }

  function leave() {
    releaseKeys();
    if (visible && state?.playing) send({ type: "pause" });
  }

  function close() {
    listeners.abort();
    sight.disconnect();
    clearInterval(padTimer);
    leave();
    visible = false;
  }

  function end(reason) {
    send = () => {};
    close();
    if (state !== null) Object.assign(state, { playing: false, warming: false, notice: "" });
    update();
    state = null;
    for (const button of bar.querySelectorAll("button")) button.disabled = true;
    root.dataset.status = "ended";
    banner.textContent = reason;
  }

  on(window, "pagehide", leave);
  send({ type: "hello" });
  return { receive, end, close };
}

export default {
  render({ model, el }) {
    const player = mount(el, (message) => model.send(message));
    const receive = (message, buffers) => player.receive(message, buffers?.[0]);
    const end = () => player.end("The kernel has stopped. Run this player's cell again.");
    model.on("msg:custom", receive);
    model.on("comm_live_update", end); // the widget's link to its kernel, which never comes back
    return () => {
      model.off("comm_live_update", end);
      model.off("msg:custom", receive);
      player.close();
    };
  },
};
