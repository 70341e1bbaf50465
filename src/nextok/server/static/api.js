// Requests to the server. Aborting one closes its connection, which stops the server's work.

let key = ""; // never stored: browsers write even a tab's session storage to disk

/** What went wrong, as a code that the page has words for. `param` is the field to blame. */
class Problem extends Error {
  constructor(code, { message, param, limit } = {}) {
    super(message);
    Object.assign(this, { code, param, limit });
  }
}

function refusal(status, { error, limit } = {}) {
  const known = { 401: "key", 403: "forbidden", 413: "context_length_exceeded", 429: "busy", 500: "failed" };
  const code = known[status] ?? (error ? error.code : "unreachable"); // a proxy may have answered
  return new Problem(code, { ...error, limit });
}

function unreachable() {
  throw new Problem("unreachable");
}

/** The seed is a string of digits, and goes in as it is: a number would be rounded above 2^53. */
function json({ seed, ...fields }) {
  const text = JSON.stringify(fields);
  return seed ? `{"seed":${seed},${text.slice(1)}` : text;
}

async function request(path, fields, signal) {
  const headers = { "Content-Type": "application/json", ...(key && { Authorization: `Bearer ${key}` }) };
  const post = fields && { method: "POST", body: json(fields) };
  const response = await fetch(path, { ...post, headers, signal, cache: "no-store" }).catch(unreachable);
  if (response.ok) return response;
  throw refusal(response.status, await response.json().catch(() => {}));
}

async function call(route, fields, signal) {
  const response = await request(`playground/${route}`, fields, signal);
  return response.json().catch(unreachable);
}

/** The choice in each event of a streamed chat. */
async function* chatStream(fields, signal) {
  const response = await request("v1/chat/completions", { ...fields, stream: true }, signal);
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let rest = ""; ; ) {
    const { value, done } = await reader.read().catch(unreachable);
    if (done) unreachable();
    const lines = (rest + value).split("\n");
    rest = lines.pop();
    for (const line of lines.filter((each) => each.startsWith("data: "))) {
      if (line === "data: [DONE]") return;
      signal.throwIfAborted();
      const event = JSON.parse(line.slice("data: ".length));
      if (event.error) throw refusal(500, event);
      yield* event.choices;
    }
  }
}

async function explanationOf(fields, signal) {
  const explanation = await call("explain", fields, signal);
  // Parsing has rounded a long seed.
  if (fields.seed) explanation.options.seed.value = JSON.rawJSON?.(fields.seed) ?? fields.seed;
  return explanation;
}
