// A stream in the browser. All of its arithmetic is in step.onnx, which graph.py records.

import * as ort from "./onnxruntime.js";

const product = (shape) => shape.reduce((a, b) => a * b, 1);

export async function download(name) {
  const response = await fetch(new URL(name, import.meta.url));
  if (!response.ok) throw new Error(`${name} could not be loaded: status ${response.status}.`);
  return response;
}

const bytes = async (name) => (await download(name)).arrayBuffer();

/** A function that gives so many standard normal numbers: mulberry32, then Box and Muller's rule. */
export function normals(seed) {
  function uniform() {
    seed = (seed + 0x6d2b79f5) | 0;
    let x = Math.imul(seed ^ (seed >>> 15), seed | 1);
    x ^= x + Math.imul(x ^ (x >>> 7), x | 61);
    return (((x ^ (x >>> 14)) >>> 0) + 0.5) / 2 ** 32;
  }
  const normal = () => Math.sqrt(-2 * Math.log(uniform())) * Math.cos(2 * Math.PI * uniform());
  return (length) => Float32Array.from({ length }, normal);
}

/** Load the model that `about`, the content of page.json, describes. Gives a maker of streams. */
export async function load(about) {
  const unpacked = ({ body }) => new Response(body.pipeThrough(new DecompressionStream("gzip")));
  const [wasm, graph, firstPast, opening] = await Promise.all([
    download("onnxruntime.wasm.gzipped").then((response) => unpacked(response).arrayBuffer()),
    ...["step.onnx", "past.bin", "opening.bin"].map(bytes),
  ]);
  // More threads would need headers that static hosts do not send. The one is a worker's.
  Object.assign(ort.env.wasm, { wasmBinary: wasm, numThreads: 1, proxy: true });
  const session = await ort.InferenceSession.create(new Uint8Array(graph));

  return function start(seed) {
    const draw = normals(seed);
    let past = new ort.Tensor(new Float32Array(firstPast.slice())); // a step takes its inputs away
    let steps = 0n;
    return {
      opening: new Uint8Array(opening), // the frames before the first step
      /** Frames [P, 2, H, W, 3], for flat booleans `keys` [P, 2, K] and `absent` [P]. */
      async step(keys, absent) {
        const result = await session.run({
          past,
          steps: new ort.Tensor(BigInt64Array.of(steps++), []),
          keys: new ort.Tensor("bool", Uint8Array.from(keys), about.keys_shape),
          absent: new ort.Tensor("bool", Uint8Array.from(absent)),
          noise: new ort.Tensor(draw(product(about.noise_shape)), about.noise_shape),
        });
        past = result.next_past;
        return result.frames.data;
      },
    };
  };
}
