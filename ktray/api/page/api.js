// Calls to the server. Paths are relative, so that they follow a route prefix.

import { anotherKey, currentKey } from "./key.js";

export async function getJson(path) {
  return (await call(path, {})).response.json();
}

/** A model that is not ready gives a 503, whose body is the report all the same. */
export async function getHealth(model) {
  const isReport = (body) => Boolean(body?.models);
  const { response, body } = await call(`health?${new URLSearchParams({ model })}`, {}, isReport);
  return body ?? response.json();
}

/** Yields a completion's chunks, each with the seconds since the request was sent. */
export async function* streamChat(fields, signal) {
  const body = JSON.stringify({ ...fields, stream: true, stream_options: { include_usage: true } });
  const headers = { "content-type": "application/json" };
  const { response, sent } = await call("v1/chat/completions", { method: "POST", headers, body, signal });
  let isComplete = false;
  for await (const line of linesOf(response, signal)) {
    if (!line.startsWith("data:")) continue;
    const data = line.slice("data:".length).trim();
    isComplete = data === "[DONE]";
    if (isComplete) continue;
    const chunk = JSON.parse(data);
    if (chunk.error) throw new Error(chunk.error.message);
    yield [chunk, (performance.now() - sent) / 1000];
  }
  if (!isComplete) throw new Error("The connection ended before the answer did.");
}

async function call(path, options, isExpected = () => false) {
  for (;;) {
    const key = currentKey();
    // The first header tells a keyless server that this is its own page, also behind a reverse proxy.
    const headers = { "x-ktray-page": "1", ...options.headers, ...(key && { authorization: `Bearer ${key}` }) };
    const sent = performance.now();
    const response = await fetch(path, { ...options, headers, cache: "no-store" }).catch(() => {
      throw new Error("The server cannot be reached.");
    });
    if (response.ok) return { response, sent };
    const body = await response.json().catch(() => null); // a proxy's error need not be JSON
    if (isExpected(body)) return { body };
    if (response.status !== 401) throw new Error(body?.error?.message ?? `The server answered ${response.status}.`);
    await anotherKey(key, options.signal);
  }
}

/** A broken connection just ends the lines. */
async function* linesOf(response, signal) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let rest = "";
  while (!signal.aborted) {
    const { value, done } = await reader.read().catch(() => ({ done: true }));
    if (done) return;
    const lines = value.split("\n");
    lines[0] = rest + lines[0];
    rest = lines.pop();
    yield* lines;
  }
}
