// The images that will go with the next message.

const tray = document.getElementById("attachments");

export function preview(url) {
  return Object.assign(new Image(), { src: url, alt: "Attached image" });
}

export function attach(url) {
  const button = Object.assign(document.createElement("button"), { type: "button", title: "Remove this image" });
  button.append(preview(url));
  button.addEventListener("click", () => button.remove());
  tray.append(button);
}

/** Attaches the images among some files, in their order. */
export async function attachFiles(files) {
  for (const file of [...files].filter(({ type }) => type.startsWith("image/"))) {
    const reader = new FileReader();
    await new Promise((resolve) => Object.assign(reader, { onloadend: resolve }).readAsDataURL(file));
    if (reader.result) attach(reader.result);
  }
}

/** Returns the data: URLs of the attached images, and detaches them. */
export function takeAttachments() {
  const urls = [...tray.querySelectorAll("img")].map(({ src }) => src);
  tray.replaceChildren();
  return urls;
}
