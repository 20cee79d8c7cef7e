// Requests to the server, with its key.

const STORED_AS = "prefill-pool-api-key";
const TIMEOUT_MS = 30_000;

let key = withStorage(storage => storage.getItem(STORED_AS)) ?? "";

class Refusal extends Error {
  constructor(status, message) {
    super(message);
    this.status = status;
  }
}

export const hasKey = () => Boolean(key);
export const get = async path => (await request(path)).json();
export const post = path => request(path, "POST");

/** A plain link could carry the key only in its URL, and so into logs. */
export async function download(fileId, filename) {
  const content = await (await request(`v1/files/${fileId}/content`)).blob();
  const link = Object.assign(document.createElement("a"), {href: URL.createObjectURL(content), download: filename});
  link.click();
  setTimeout(() => URL.revokeObjectURL(link.href), TIMEOUT_MS);
}

/** Keeps a key only if the server takes it. One that was pasted with quotation marks is tried without them too. */
export async function tryKey(typed) {
  const whole = typed.replace(/[\p{Cc}\p{Cf}]/gu, "").trim();
  for (const candidate of new Set([whole, whole.replace(/^\p{Quotation_Mark}|\p{Quotation_Mark}$/gu, "")])) {
    try {
      await request("v1/models", "GET", candidate);
    } catch (error) {
      if (error.status === 401) continue;
      throw error;
    }
    key = candidate;
    withStorage(storage => storage.setItem(STORED_AS, key));
    return true;
  }
  return false;
}

async function request(path, method = "GET", bearer = key) {
  // A header holds bytes, and the server compares them with its key in UTF-8.
  const headers = {Authorization: `Bearer ${String.fromCharCode(...new TextEncoder().encode(bearer))}`};
  const patience = new AbortController();
  const timer = setTimeout(() => patience.abort(), TIMEOUT_MS);
  const response = await fetch(path, {method, headers, cache: "no-store", signal: patience.signal})
    .catch(() => Promise.reject(new Error("the server does not answer")))
    .finally(() => clearTimeout(timer));
  if (response.ok) return response;
  const body = await response.json().catch(() => null);  // A proxy's errors are not JSON.
  throw new Refusal(response.status, body?.error?.message ?? `the server answered ${response.status}`);
}

/** A browser that blocks cookies blocks this too. The key then lasts until a reload. */
function withStorage(use) {
  try {
    return use(sessionStorage);
  } catch {
    return null;
  }
}
