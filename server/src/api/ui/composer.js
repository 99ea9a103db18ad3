// The message that is being written: its text, and the pictures that are attached to it.

/** Pictures are read when they are attached, so it does not matter what then becomes of their files. */
function readPicture(file) {
  return new Promise((resolve, reject) => {
    const reader = new FileReader();
    reader.onload = () => resolve({ name: file.name, url: reader.result });
    reader.onerror = () => reject(new Error(`${file.name} could not be read. Attach it again.`));
    reader.readAsDataURL(file);
  });
}

const composer = {
  images: [],
  /** Resolves once all pictures that have been chosen are read. */
  reading: Promise.resolve(),
  onTextChange() {},
  onImagesChange() {},

  get draft() {
    return { text: $("text").value, images: this.images };
  },

  /** Shows a draft, and tells no listener. */
  show({ text, images }) {
    $("text").value = text;
    this.showImages(images);
  },

  showImages(images) {
    this.images = images;
    const preview = (image) => {
      const remove = () => this.setImages(this.images.filter((other) => other !== image));
      const picture = element("img", { src: image.url, alt: image.name });
      return element("li", {}, picture, button("×", remove, { ariaLabel: `Remove ${image.name}` }));
    };
    $("attachments").replaceChildren(...images.map(preview));
  },

  setImages(images) {
    this.showImages(images);
    showMessage("notice", "");
    this.onImagesChange();
  },

  attach(files) {
    for (const file of files) {
      const read = async () => {
        if (!file.type.startsWith("image/")) throw new Error(`${file.name} is not a picture.`);
        const picture = await readPicture(file);
        this.setImages([...this.images, picture]);
      };
      this.reading = this.reading.then(read).catch((error) => showMessage("notice", error.message));
    }
  },
};

$("attach").onclick = () => $("files").click();
$("files").onchange = () => {
  composer.attach([...$("files").files]);
  $("files").value = "";
};
$("text").onpaste = (event) => {
  // An office program puts a picture of the copied text beside the text itself.
  if (!event.clipboardData.types.includes("text/plain")) composer.attach([...event.clipboardData.files]);
};
$("text").oninput = () => composer.onTextChange();
