// The protocol from Node.js: `npm install @msgpack/msgpack && node no_sdk.mjs [URL]`.
import { decode, encode } from "@msgpack/msgpack";

const tensor = (numbers) => ({
  dtype: "float32",
  shape: [numbers.length],
  data: new Uint8Array(Float32Array.from(numbers).buffer),
});

const url = process.argv[2] ?? "http://127.0.0.1:8000";
const response = await fetch(`${url}/grad/cumprod`, {
  method: "POST",
  headers: { "Content-Type": "application/msgpack" },
  body: encode({ x: tensor([3, 0, 5, 2]), out_grad: tensor([1, 2, 3, 4]), axis: 0 }),
});
if (!response.ok) throw new Error((await response.json()).detail);

// Replies align their data, so it can be viewed where it lies.
const { data } = decode(await response.arrayBuffer()).x_grad;
console.log(...new Float32Array(data.buffer, data.byteOffset, data.byteLength / 4));
