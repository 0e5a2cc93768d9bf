// The page of `miralib serve`: the notebook's player, over a WebSocket.
// A message from the server is a line of JSON, and then any JPEG.

import { mount } from "./player.js";

const address = new URL(`ws${location.search}`, location.href);
address.protocol = address.protocol.replace("http", "ws");
const socket = Object.assign(new WebSocket(address), { binaryType: "arraybuffer" });
let player = null;

socket.onopen = () => {
  const send = (message) => socket.readyState === socket.OPEN && socket.send(JSON.stringify(message));
  player = mount(document.body, send);
};
socket.onmessage = ({ data }) => {
  const bytes = new Uint8Array(data);
  const end = bytes.indexOf(10);
  const message = JSON.parse(new TextDecoder().decode(bytes.subarray(0, end)));
  player.receive(message, bytes.subarray(end + 1));
};
socket.onclose = ({ reason }) => {
  player?.close();
  document.body.textContent = `${reason || "The connection was lost."} Reload to try again.`;
};
