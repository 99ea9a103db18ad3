// Requests to the server, and the API key that they carry. The key is kept until the tab is closed.

const NO_ANSWER = "The server does not answer.";

class NeedsKey extends Error {}

let apiKey = "";
try {
  apiKey = sessionStorage.getItem("tallow.key") ?? "";
} catch {
  // A browser that blocks storage asks for the key after each reload.
}

async function call(path, options = {}) {
  const key = apiKey;
  const headers = key ? { Authorization: `Bearer ${key}` } : {};
  const response = await fetch(path, { ...options, headers }).catch((error) => {
    throw error.name === "AbortError" ? error : new Error(NO_ANSWER);
  });
  if (response.status === 401) {
    // The refusal may be of a key that has been replaced meanwhile.
    if (key === apiKey) {
      $("key-request").textContent = key ? "The server did not accept that API key." : "This server needs an API key.";
      $("login").hidden = false;
    }
    throw new NeedsKey("Enter the server's API key, and send again.");
  }
  if (!response.ok) {
    const body = await response.json().catch(() => null);
    throw new Error(body?.error?.message ?? `The server answered with status ${response.status}.`);
  }
  return response;
}

/** The chunks of a streamed chat completion. It throws unless the stream comes to its proper end. */
async function* chatChunks(body, signal) {
  const response = await call("v1/chat/completions", { method: "POST", body: JSON.stringify(body), signal });
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let unfinished = "";
  for (;;) {
    const { value, done } = await reader.read().catch(() => ({ done: true }));
    signal.throwIfAborted();
    if (done) throw new Error("The connection to the server was lost.");
    const lines = (unfinished + value).split("\n");
    unfinished = lines.pop();
    for (const line of lines.filter((line) => line.startsWith("data: "))) {
      if (line === "data: [DONE]") return;
      const chunk = JSON.parse(line.slice("data: ".length));
      if (chunk.error) throw new Error(chunk.error.message);
      yield chunk;
    }
  }
}

$("login").onsubmit = (event) => {
  event.preventDefault();
  apiKey = $("key").value.trim();
  $("login").hidden = true;
  showMessage("notice", "");
  sessionStorage.setItem("tallow.key", apiKey);
};
