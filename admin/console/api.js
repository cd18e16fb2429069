// Calls to the node that served the page, with the token that this tab keeps.

const KEY = "sluicefs-token";
const READ_TIMEOUT_MS = 20_000;
const CHANGE_TIMEOUT_MS = 60_000;

export const token = {
  get: () => sessionStorage.getItem(KEY),
  set: (text) => sessionStorage.setItem(KEY, text),
  forget: () => sessionStorage.removeItem(KEY),
};

/** `status` is 0 if the node gave no answer. */
export class Problem extends Error {
  constructor(status, message) {
    super(message.replace(/^./, (first) => first.toUpperCase()).replace(/\.?$/, "."));
    this.status = status;
  }
}

export async function call(method, path, { body, secret = token.get() } = {}) {
  const isRead = method === "GET";
  let response, text;
  try {
    response = await fetch(path, {
      method,
      headers: { Authorization: `Bearer ${secret}`, "Content-Type": "application/json" },
      body: JSON.stringify(body),
      cache: "no-store",
      signal: AbortSignal.timeout(isRead ? READ_TIMEOUT_MS : CHANGE_TIMEOUT_MS),
    });
    text = await response.text();
  } catch {
    throw new Problem(0, `this node does not answer${isRead ? "" : ". The change may have been made"}`);
  }
  const answer = parse(text);
  if (response.ok && (answer || response.status === 204)) return answer;
  throw new Problem(response.status, answer?.message ?? `the answer (HTTP ${response.status}) is not the API's`);
}

/** A proxy in between may answer with anything. */
function parse(text) {
  try {
    return JSON.parse(text);
  } catch {
    return null;
  }
}
