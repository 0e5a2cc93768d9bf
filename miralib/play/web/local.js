// The page of `miralib export`: the notebook's player, with the model in the browser.
// This file answers the player's messages, as controller.py does in a kernel.

import { mount } from "./player.js";
import { download, load } from "./stream.js";

const WINDOW = 6; // frames sent and not yet shown, at which the game waits for the player
const MARGIN = 8; // ms by which a step is meant to be early
const WARM_UP = 3; // steps
const RECALL = 8; // a step is expected to take as long as the slowest of so many before it

const advice = document.querySelector(".mira-advice");
advice.textContent = "A neural network draws this match, in your browser.";
addEventListener("error", (event) => (advice.textContent = event.message));
const about = await (await download("page.json")).json();
const [players, rows] = about.keys_shape;
const { size, columns, fps, title } = about.states[0];
document.querySelector("h1").textContent = document.title = `MIRA: ${title}`;

// In a frame of a page from the same site, such as the book's front page, it takes the room it needs.
if (frameElement) {
  document.body.classList.add("mira-framed");
  const fit = () => (frameElement.style.height = `${document.body.offsetHeight}px`);
  new ResizeObserver(fit).observe(document.body);
}

const state = { playing: false, warming: true, compare: false, local: true, notice: "", error: "" };
let car = 0;
let start = null; // makes a stream, once the model has loaded
let match = null; // a stream, and how many frames it has made
let held = [];
let taps = []; // keys that went down since the last row was read
let [sent, shown] = [0, 0];
let wake = () => {};

const sendState = () => player.receive({ ...about.states[car ?? players], ...state });
const sleep = (ms) => new Promise((resolve) => setTimeout(resolve, ms));

/** One of the `frames` [P, rows, H, W, 3], with the views in a grid. */
function picture(frames, row) {
  const [height, width] = size;
  const image = new ImageData(columns * width, Math.ceil(players / columns) * height);
  image.data.fill(255);
  for (let view = 0; view < players; view++) {
    const [top, left] = [Math.floor(view / columns) * height, (view % columns) * width];
    let from = (view * rows + row) * height * width * 3;
    for (let y = 0; y < height; y++) {
      for (let x = 0, to = 4 * ((top + y) * image.width + left); x < width; x++, to++) {
        for (let channel = 0; channel < 3; channel++) image.data[to++] = frames[from++];
      }
    }
  }
  return image;
}

/** The names of the keys in the next row. The shortest tap counts for one. */
function readKeys() {
  const names = [...held, ...taps];
  taps = [];
  return car === null ? [] : names;
}

function reset() {
  if (start === null) return;
  const seed = new URLSearchParams(location.search).get("seed") ?? Math.random() * 2 ** 31;
  match = { stream: start(seed | 0), index: 0 };
  taps = [];
  const still = { type: "frame", number: null, index: 0, keys: [] };
  player.receive(still, picture(match.stream.opening, rows - 1));
}

/** The next frames of a match, each as the arguments of the player's `receive`. */
async function step(current) {
  const pressed = Array.from({ length: rows }, readKeys);
  const absent = Array.from({ length: players }, (_, seat) => seat !== car);
  const keys = absent.flatMap((away) =>
    pressed.flatMap((names) => about.key_names.map((name) => !away && names.includes(name))),
  );
  const frames = await current.stream.step(keys, absent);
  return pressed.map((names, row) => [
    { type: "frame", index: ++current.index, keys: names },
    picture(frames, row),
  ]);
}

/** Each step begins as late as it can, because it reads the keys as it begins. */
async function run() {
  let [costs, due] = [[0], 0];
  for (;;) {
    await sleep(due - Math.max(...costs) - MARGIN - performance.now());
    while (!state.playing || sent - shown >= WINDOW) await new Promise((done) => (wake = done));
    const [current, began] = [match, performance.now()];
    const frames = await step(current);
    const now = performance.now();
    costs = [now - began, ...costs].slice(0, RECALL);
    due = Math.max(due, now - 500 / fps); // up to half a frame of delay is made up
    for (const [message, image] of frames) {
      const show = () => current === match && player.receive({ ...message, number: ++sent }, image);
      setTimeout(show, due - now);
      due += Math.max(1000 / fps, costs[0] / rows); // a slow machine plays in even slow motion
    }
  }
}

function receive(message) {
  switch (message.type) {
    case "ack":
      shown = Math.max(shown, message.number);
      return wake();
    case "keys":
      taps.push(...message.down.filter((name) => !held.includes(name)));
      held = message.down;
      return;
    case "play":
    case "pause":
      state.playing = message.type === "play" && !state.error;
      taps = [];
      break;
    case "car":
      car = message.car;
      break;
    case "reset":
      reset();
  }
  sendState();
  wake();
}

const player = mount(document.body, (message) => queueMicrotask(() => receive(message)));
try {
  const loaded = await load(about);
  // The browser optimises WebAssembly only once it has run, so the first steps are slow.
  for (let count = 0; count < WARM_UP; count++) await step({ stream: loaded(0), index: 0 });
  start = loaded;
  state.warming = false;
  receive({ type: "reset" });
  await run();
} catch (error) {
  const reason = `The model has stopped. Reload to try again.\n\n${error?.message ?? error}`;
  Object.assign(state, { playing: false, warming: false, error: reason });
  sendState();
}
