// The open chat: asking, retrying and editing, and moving between chats. The address's fragment is the chat's id.

const SAVE_EVERY_MS = 2000;

let chat = { id: "", messages: [], attachments: [] };
/** While an answer is coming: its AbortController, its GrowingAnswer, and a promise of its end. */
let running = null;
/** While a question is being edited: its index, and the draft that was set aside for it. */
let editing = null;

function showChat() {
  const view = (message, index) => {
    if (message === running?.growing.answer) return running.growing.view;
    const action = (label, act) => button(label, () => act(index), { disabled: Boolean(running || editing) });
    if (message.role === "user") return questionView(message, action("Edit", beginEdit));
    return answerView(message, index === chat.messages.length - 1 && action("Retry", retry));
  };
  $("transcript").replaceChildren(...chat.messages.map(view));
  $("send").textContent = running ? "Stop" : "Send";
  $("editing").hidden = !editing;
}

async function showChatList() {
  const item = ({ id, title }) => {
    const anchor = element("a", { href: `#${id}`, title, ariaCurrent: id === chat.id ? "page" : null }, title);
    anchor.onclick = () => openPanel(null);
    return element("li", {}, anchor, button("×", () => removeChat(id, title), { ariaLabel: `Delete ${title}` }));
  };
  $("chat-list").replaceChildren(...(await listChats()).map(item));
}

/** The next message, which during an edit is not the one in the composer. */
const ownDraft = () => editing?.setAside ?? composer.draft;

function saveDraftText() {
  remember(`draft.${chat.id}`, ownDraft().text);
  remember(`edit.${chat.id}`, editing && { index: editing.index, text: composer.draft.text });
}

async function save() {
  saveDraftText();
  chat.attachments = ownDraft().images;
  await saveChat(chat);
  await showChatList();
}

/** A message as the API takes it. A model that cannot see is told where a picture was. */
function wireMessage({ role, text, images }, model) {
  if (!images.length) return { role, content: text };
  if (isBlind(model)) return { role, content: "[A picture that you cannot see]\n".repeat(images.length) + text };
  const pictures = images.map(({ url }) => ({ type: "image_url", image_url: { url } }));
  return { role, content: [...pictures, { type: "text", text }] };
}

function requestBody(messages, model) {
  // A question whose answer has no text stays, as it does on the screen. The server joins it to the next.
  const said = messages.filter(({ role, text }) => role === "user" || text);
  const system = systemPrompt() ? [{ role: "system", content: systemPrompt() }] : [];
  const all = [...system, ...said.map((message) => wireMessage(message, model))];
  return { model: model.id, messages: all, stream: true, return_progress: true, ...samplingFields() };
}

/** Fills in an answer as its chunks come. */
async function receive(body, { growing, controller }) {
  const { answer } = growing;
  let savedAt = performance.now();
  for await (const chunk of chatChunks(body, controller.signal)) {
    const { delta, finish_reason: finish } = chunk.choices[0];
    if (chunk.prompt_progress) growing.showProgress(chunk.prompt_progress);
    if (delta.content || delta.reasoning_content) {
      answer.text += delta.content ?? "";
      answer.reasoning += delta.reasoning_content ?? "";
      growing.showText();
    }
    if (finish) answer.mark = finish === "length" ? "cut" : "";
    if (chunk.timings) {
      const { predicted_n: tokens, predicted_per_second: speed, cache_n: cached } = chunk.timings;
      answer.figures = `${body.model}: ${tokens} tokens, ${speed.toFixed(1)} a second, ${cached} from the cache`;
    }
    if (performance.now() - savedAt > SAVE_EVERY_MS) {
      savedAt = performance.now();
      saveChat(chat);
    }
  }
}

/** Why a question cannot be sent to the chosen model, or an empty string. */
function objection(question) {
  const model = chosenModel();
  if (!model) return "There is no model to ask yet.";
  if (!question.images.length || !isBlind(model)) return "";
  return `${model.id} cannot see pictures. Remove the picture, or choose a model that sees.`;
}

/** Makes `messages` the chat, and gets an answer to the last. If that comes to nothing, the chat is put back, and `undo` is called. */
function ask(messages, undo = () => {}) {
  const model = chosenModel();
  const before = chat.messages;
  // This mark is what a reload finds if it comes before the answer's end.
  const answer = { role: "assistant", text: "", images: [], reasoning: "", mark: "interrupted", figures: "" };
  running = { controller: new AbortController(), growing: new GrowingAnswer(answer) };
  chat.messages = [...messages, answer];
  showChat();
  scrollToEnd();
  save();

  const finish = async () => {
    try {
      await receive(requestBody(messages, model), running);
      if (isBlind(model) && messages.some(({ images }) => images.length)) {
        answer.figures += ". It cannot see this chat's pictures.";
      }
    } catch (error) {
      const wasStopped = running.controller.signal.aborted;
      if (wasStopped) answer.mark = "stopped";
      else showMessage("notice", error.message);
      // A new question stays when it is stopped. But an empty answer must not replace what was there.
      const replacesOld = messages.length <= before.length;
      if (!answer.text && !answer.reasoning && (replacesOld || !wasStopped)) {
        chat.messages = before;
        undo();
      }
    }
    running = null;
    showChat();
    await save();
  };
  running.ended = finish();
}

async function send() {
  await composer.reading;
  const draft = composer.draft;
  if (running || (!draft.text.trim() && !draft.images.length)) return;
  showMessage("notice", objection(draft));
  if (objection(draft)) return;
  const edit = editing;
  const earlier = chat.messages.slice(0, edit?.index);
  editing = null;
  composer.show(edit?.setAside ?? { text: "", images: [] });
  openPanel(null);

  const giveBack = () => {
    const since = composer.draft;
    if (edit) {
      editing = { index: edit.index, setAside: since };
      composer.show(draft);
    } else {
      composer.show({ text: [draft.text, since.text].filter(Boolean).join("\n"), images: [...draft.images, ...since.images] });
    }
  };
  ask([...earlier, { role: "user", ...draft }], giveBack);
}

function retry(index) {
  const messages = chat.messages.slice(0, index);
  showMessage("notice", objection(messages.at(-1)));
  if (!objection(messages.at(-1))) ask(messages);
}

function beginEdit(index, text = chat.messages[index].text) {
  editing = { index, setAside: composer.draft };
  composer.show({ text, images: chat.messages[index].images });
  saveDraftText();
  showChat();
  $("text").focus();
}

function cancelEdit() {
  composer.show(ownDraft());
  editing = null;
  saveDraftText();
  showChat();
}

async function stop() {
  running?.controller.abort();
  await running?.ended;
}

const newChatId = () => crypto.getRandomValues(new Uint32Array(2)).join("-");

async function openChat() {
  await stop();
  if (chat.id && !chat.messages.length) await save();
  const id = location.hash.slice(1);
  const loaded = await loadChat(id);
  // The user may have moved on while it was read.
  if (id !== location.hash.slice(1)) return;
  const typedEarly = chat.id ? "" : $("text").value;
  chat = loaded;
  editing = null;
  remember("chat", id);
  composer.show({ text: typedEarly || (recall(`draft.${id}`) ?? ""), images: chat.attachments });
  const edit = recall(`edit.${id}`);
  if (chat.messages[edit?.index]?.role === "user") beginEdit(edit.index, edit.text);
  showMessage("notice", "");
  showChat();
  scrollToEnd();
  await showChatList();
}

function startNewChat() {
  openPanel(null);
  location.hash = newChatId();
  $("text").focus();
}

async function removeChat(id, title) {
  if (!confirm(`Delete “${title}”?`)) return;
  if (id === chat.id) {
    await stop();
    editing = null;
    chat.messages = [];
    composer.show({ text: "", images: [] });
  }
  await deleteChat(id);
  if (id === chat.id) startNewChat();
  else await showChatList();
}

/** Without this, a tab would write its old copy of a chat over what another has added. */
otherTabs.onmessage = async ({ data: id }) => {
  showChatList();
  if (id !== chat.id) return;
  const { messages } = await loadChat(id);
  if (id !== chat.id || running) return;
  chat.messages = messages;
  showChat();
};
composer.onTextChange = saveDraftText;
composer.onImagesChange = save;
$("ask").onsubmit = (event) => {
  event.preventDefault();
  if (running) stop();
  else send();
};
$("text").onkeydown = (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  send();
};
$("cancel-edit").onclick = cancelEdit;
$("new-chat").onclick = startNewChat;
window.onhashchange = openChat;
if (location.hash.length < 2) history.replaceState(null, "", `#${recall("chat") ?? newChatId()}`);
openChat();
