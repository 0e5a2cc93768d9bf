// The page of `miralib serve`: the notebook's player, over a WebSocket.
// A message from the server is a line of JSON, and then any JPEG.

import { add, addButton, mount } from "./player.js";

const MINUTES = [1, 2, 5, 10];

// The tab keeps a random name, by which it gets its seat back after a reload.
sessionStorage.guest ??= crypto.getRandomValues(new Uint32Array(4)).join("-");
const address = new URL(`ws${location.search}`, location.href);
address.protocol = address.protocol.replace("http", "ws");
address.searchParams.set("guest", sessionStorage.guest);
const socket = Object.assign(new WebSocket(address), { binaryType: "arraybuffer" });
const send = (message) => socket.readyState === socket.OPEN && socket.send(JSON.stringify(message));
let player = null;

const header = add(document.body, "header");
const title = add(header, "h1", "", "MIRA");
const advice = add(header, "span", "mira-advice");
const desk = Object.assign(add(header, "div", "mira-desk"), { hidden: true }); // the teacher's
const length = add(add(desk, "label", "", "A match lasts "), "select");
length.add(new Option("for ever", ""));
for (const minutes of MINUTES) length.add(new Option(`${minutes} min`, minutes));
length.onchange = () => send({ type: "length", minutes: Number(length.value) || null });
addButton(desk, "Free all seats", "Everybody goes back to watching", () => send({ type: "free" }));

function update(state) {
  title.textContent = document.title = `MIRA: ${state.title}`;
  const full = state.taken.length === state.cars.length;
  const next = full ? "All seats are taken, so watch for now." : "Pick a seat to play.";
  advice.textContent = `A neural network draws this match. ${state.car === null ? next : ""}`;
  desk.hidden = !state.teacher;
  length.value = state.minutes ?? "";
}

socket.onopen = () => {
  player = mount(document.body, send);
};
socket.onmessage = ({ data }) => {
  const bytes = new Uint8Array(data);
  const end = bytes.indexOf(10);
  const message = JSON.parse(new TextDecoder().decode(bytes.subarray(0, end)));
  if (message.type === "state") update(message);
  player.receive(message, bytes.subarray(end + 1));
};
socket.onclose = ({ reason }) => {
  player?.close();
  document.body.textContent = `${reason || "The connection was lost."} Reload to try again.`;
};
// Back can bring the page out of the browser's cache, without its connection.
addEventListener("pageshow", ({ persisted }) => persisted && location.reload());
