// Checking a record without trusting the gateway: RFC 9162 inclusion, under a C2SP checkpoint.

const utf8 = (text) => new TextEncoder().encode(text);
const decoded = (text) => Uint8Array.from(atob(text), (each) => each.charCodeAt(0));
const hex = (bytes) => [...bytes].map((each) => each.toString(16).padStart(2, "0")).join("");
const sha256 = async (...parts) =>
  new Uint8Array(
    await crypto.subtle.digest("SHA-256", Uint8Array.from(parts.flatMap((part) => [...part]))),
  );

/** What a checkpoint says, whoever signed it. */
export function stated(note) {
  const [origin, size, root] = note.split("\n");
  return { origin, size: Number(size), root };
}

export async function isSigned(note, key) {
  const [, name, id, encoded] =
    /^([^+]+)\+([0-9a-f]{8})\+([A-Za-z0-9+/]{44})$/.exec(key.trim()) ?? [];
  if (!name) throw new Error("The key is not of the form NAME+ID+BASE64.");
  const typed = decoded(encoded);
  if (typed[0] !== 1 || !hex(await sha256(utf8(`${name}\n`), typed)).startsWith(id)) return false;
  const verifier = await crypto.subtle.importKey("raw", typed.slice(1), "Ed25519", false, [
    "verify",
  ]);
  const end = note.lastIndexOf("\n\n");
  for (const line of note.slice(end + 2).split("\n")) {
    if (!line.startsWith(`— ${name} `) || stated(note).origin !== name) continue;
    const signature = decoded(line.split(" ")[2]);
    const body = utf8(note.slice(0, end + 1));
    if (
      hex(signature.slice(0, 4)) === id &&
      (await crypto.subtle.verify("Ed25519", verifier, signature.slice(4), body))
    )
      return true;
  }
  return false;
}

/** Whether the leaf, as record `index` of `size`, leads through `hashes` to `root`. */
export async function isIncluded(leaf, index, size, hashes, root) {
  if (!(index >= 0 && index < size)) return false;
  const left = hashes.map(decoded);
  let found = await sha256([0], utf8(leaf));
  for (
    let at = index, last = size - 1;
    last > 0;
    at = Math.floor(at / 2), last = Math.floor(last / 2)
  ) {
    if (at % 2 === 0 && at === last) continue; // it has no sibling on this level
    const sibling = left.shift();
    if (!sibling) return false;
    found = await (at % 2 ? sha256([1], sibling, found) : sha256([1], found, sibling));
  }
  return !left.length && hex(found) === hex(decoded(root));
}

/** The steps for the record at `index`, each `[passed, words]`. Throws if they cannot be taken. */
export async function verify(index, { leaf, hashes, checkpoint }, key) {
  if (!crypto.subtle) throw new Error("Browsers do this only over HTTPS or on localhost.");
  const { origin, size, root } = stated(checkpoint);
  return [
    [
      await isIncluded(leaf, index, size, hashes, root),
      `The record's hash leads, through ${hashes.length} others, to the checkpoint's root.`,
    ],
    [
      await isSigned(checkpoint, key),
      `The checkpoint of ${size} records is signed by the key of ${origin}.`,
    ],
  ];
}
