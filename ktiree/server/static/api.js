// Calls the server. URLs are relative, so that the page also works under a proxy's path.

export class ServerError extends Error {
  constructor(message, status) {
    super(message);
    this.status = status;
  }
}

export async function servedModel(key) {
  const response = await request("v1/models", key);
  return (await response.json()).data[0];
}

/** Yields the chunks of a streamed chat completion, and throws unless the stream reaches its end. */
export async function* chatChunks(messages, key, signal) {
  const body = JSON.stringify({ messages, stream: true });
  const response = await request("v1/chat/completions", key, { method: "POST", body, signal });
  for await (const line of lines(response.body)) {
    if (!line.startsWith("data:")) continue;
    const data = line.slice("data:".length).trim();
    if (data === "[DONE]") return;
    const chunk = JSON.parse(data);
    if (chunk.error) throw new ServerError(chunk.error.message);
    yield chunk;
  }
  throw new Error("The connection to the server was lost.");
}

async function request(url, key, options = {}) {
  const headers = new Headers({ "Content-Type": "application/json" });
  // A header holds bytes, and the server compares them with the key in UTF-8.
  if (key) headers.set("Authorization", `Bearer ${String.fromCharCode(...new TextEncoder().encode(key))}`);
  const response = await fetch(url, { ...options, headers }).catch(() => {
    throw new Error("The server cannot be reached.");
  });
  if (response.ok) return response;
  const body = await response.json().catch(() => null); // A proxy's error may not be JSON.
  throw new ServerError(body?.error?.message ?? `The server answered with status ${response.status}.`, response.status);
}

/** Yields whole lines until the stream ends or breaks. */
async function* lines(stream) {
  const reader = stream.pipeThrough(new TextDecoderStream()).getReader();
  let rest = "";
  while (true) {
    const { value, done } = await reader.read().catch(() => ({ done: true }));
    if (done) return;
    const parts = (rest + value).split("\n");
    rest = parts.pop();
    yield* parts;
  }
}
