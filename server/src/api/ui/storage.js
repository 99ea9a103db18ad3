// What the page keeps in the browser. People's chats are stored so, and every later version must open them.
//
// IndexedDB `tallow`, version 1, has two stores, which are both keyed by a chat's id:
//   summaries  { id, title, updated }
//   chats      { id, messages, attachments }
// A message is { role, text, images } and, in an answer, { reasoning, mark, figures }. An image is { name, url }.
// localStorage has what must outlast a reload right after a keystroke, as JSON under `tallow.1.NAME`.

function warnNotKept(error) {
  showMessage("notice", `This browser cannot keep the chat: ${error?.message || error?.name}`);
}

function recall(name) {
  try {
    return JSON.parse(localStorage.getItem(`tallow.1.${name}`));
  } catch {
    return null;
  }
}

/** An empty value forgets the name. */
function remember(name, value) {
  try {
    if (value) localStorage.setItem(`tallow.1.${name}`, JSON.stringify(value));
    else localStorage.removeItem(`tallow.1.${name}`);
  } catch (error) {
    warnNotKept(error);
  }
}

const database = new Promise((resolve, reject) => {
  const opening = indexedDB.open("tallow", 1);
  opening.onupgradeneeded = () => {
    opening.result.createObjectStore("summaries", { keyPath: "id" });
    opening.result.createObjectStore("chats", { keyPath: "id" });
  };
  opening.onsuccess = () => resolve(opening.result);
  opening.onerror = () => reject(opening.error);
});

/** Runs `work` on both stores, and gives the result of the request that it returns. The page goes on after a failure. */
async function transact(mode, work) {
  try {
    const transaction = (await database).transaction(["summaries", "chats"], mode);
    const request = work(transaction.objectStore("summaries"), transaction.objectStore("chats"));
    transaction.commit();
    return await new Promise((resolve, reject) => {
      transaction.oncomplete = () => resolve(request?.result);
      transaction.onabort = () => reject(transaction.error);
    });
  } catch (error) {
    warnNotKept(error);
  }
}

async function loadChat(id) {
  return (await transact("readonly", (_, chats) => chats.get(id))) ?? { id, messages: [], attachments: [] };
}

async function listChats() {
  const all = (await transact("readonly", (summaries) => summaries.getAll())) ?? [];
  return all.sort((a, b) => b.updated - a.updated);
}

/** Each tab tells the others the id of any chat that it has changed. */
const otherTabs = new BroadcastChannel("tallow");

/** A chat with no messages is kept for as long as it has a draft. */
async function saveChat(chat) {
  const draft = recall(`draft.${chat.id}`) ?? "";
  if (!chat.messages.length && !chat.attachments.length && !draft.trim()) return deleteChat(chat.id);
  const title = (chat.messages[0]?.text ?? draft).trim().slice(0, 80) || "A picture";
  await transact("readwrite", (summaries, chats) => {
    chats.put(chat);
    summaries.put({ id: chat.id, title, updated: Date.now() });
  });
  otherTabs.postMessage(chat.id);
}

async function deleteChat(id) {
  remember(`draft.${id}`, "");
  remember(`edit.${id}`, "");
  await transact("readwrite", (summaries, chats) => {
    summaries.delete(id);
    chats.delete(id);
  });
  otherTabs.postMessage(id);
}
