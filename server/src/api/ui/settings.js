// The model picker, the system prompt and the sampling settings. They hold for all chats.

/** The models that can chat, as `/v1/models` describes them. */
let models = [];

const chosenModel = () => models.find((model) => model.id === $("model").value);

/** A model whose header could not be read gets the benefit of the doubt, so that the server says what is wrong. */
const isBlind = (model) => model.meta?.vision === false;

function showModels(listed) {
  models = listed.filter((model) => model.meta?.generates !== false);
  const labels = models.map(({ id, meta }) => (meta?.vision ? `${id} (sees pictures)` : id));
  // Replacing the options would close the picker under the user's hand.
  if (JSON.stringify(labels) === JSON.stringify([...$("model").options].map((option) => option.textContent))) return;
  const wanted = $("model").value || recall("model");
  const option = ({ id }, index) => element("option", { value: id, selected: id === wanted }, labels[index]);
  $("model").replaceChildren(...models.map(option));
}

const systemPrompt = () => $("settings").elements.system.value.trim();

/** The fields of a request that the user has set. The server's defaults hold for the others. */
function samplingFields() {
  const fields = {};
  for (const input of $("settings").querySelectorAll("input")) {
    if (input.value !== "") fields[input.name] = input.valueAsNumber;
  }
  return fields;
}

$("model").onchange = () => {
  remember("model", $("model").value);
  showMessage("notice", "");
};
$("settings").oninput = () => remember("settings", Object.fromEntries(new FormData($("settings"))));
$("settings").onsubmit = (event) => event.preventDefault();
for (const input of $("settings").elements) {
  input.value = recall("settings")?.[input.name] ?? "";
}
