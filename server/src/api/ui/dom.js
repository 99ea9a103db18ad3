// Building the page's elements. Text reaches the page only as text nodes, and never as HTML.

const $ = (id) => document.getElementById(id);

/** An element with these properties. A child that is a string becomes text, and one that is falsy is left out. */
function element(tag, properties = {}, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  for (const child of children.flat()) {
    if (child) made.append(child);
  }
  return made;
}

function button(label, onclick, properties = {}) {
  return element("button", { type: "button", onclick, ...properties }, label);
}

/** Shows a message in an element, or hides the element if the message is empty. */
function showMessage(id, message) {
  if ($(id).textContent !== message) $(id).textContent = message;
  $(id).hidden = !message;
}

/** It copies through the `copy` event, since `navigator.clipboard` is missing on a page served over plain HTTP. */
function copyButton(text) {
  const fill = (event) => {
    event.clipboardData.setData("text/plain", text);
    event.preventDefault();
  };
  return button("Copy", ({ target }) => {
    document.addEventListener("copy", fill);
    target.textContent = document.execCommand("copy") ? "Copied" : "Not copied";
    document.removeEventListener("copy", fill);
    setTimeout(() => (target.textContent = "Copy"), 1500);
  });
}

/** On a narrow screen, opens the panel with this id and closes the other. With no id, it closes both. */
function openPanel(id) {
  for (const panel of ["chats", "side"]) {
    $(panel).classList.toggle("open", panel === id);
    $(`show-${panel}`).ariaExpanded = String(panel === id);
  }
}

for (const panel of ["chats", "side"]) {
  $(`show-${panel}`).onclick = () => openPanel($(panel).classList.contains("open") ? null : panel);
}
