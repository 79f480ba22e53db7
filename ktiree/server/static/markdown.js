// Shows a little of Markdown: fenced code, headings, inline code and bold. The rest stays as it was written.
// The model's text only ever becomes text nodes, so it cannot add markup, links or images.

const OPENING_FENCE = /^( *)(`{3,}|~{3,})([^`]*)$/;
const HEADING = /^#{1,6} +(.*)$/;
const INLINE = /(`[^`\n]+`|\*\*[^*\s][^*\n]*\*\*)/;
const COPIED_MILLISECONDS = 1500;

const shownBlocks = new WeakMap();

/** Makes the container show the text. Unchanged blocks keep their elements, so a selection survives streaming. */
export function showMarkdown(container, text) {
  const blocks = blocksOf(text);
  blocks.forEach((block, index) => {
    let element = container.children[index];
    if (!element) {
      element = container.appendChild(emptyElement(block.tag));
    } else if (element.localName !== block.tag) {
      element.replaceWith((element = emptyElement(block.tag)));
    }
    fill(element, block.lines.join("\n"), block.language);
  });
  while (container.children.length > blocks.length) container.lastElementChild.remove();
}

function blocksOf(text) {
  const blocks = [];
  let code = null;
  let paragraph = null;
  for (const line of text.split(/\r?\n/)) {
    if (code) {
      if (closes(code.fence, line.trim())) code = null;
      else code.lines.push(line.replace(code.indent, ""));
      continue;
    }
    const opening = OPENING_FENCE.exec(line);
    const heading = HEADING.exec(line);
    if (opening || heading || !line.trim()) paragraph = null;
    if (opening) {
      const [, spaces, fence, language] = opening;
      code = { tag: "figure", lines: [], fence, language: language.trim(), indent: RegExp(`^ {0,${spaces.length}}`) };
      blocks.push(code);
    } else if (heading) {
      blocks.push({ tag: "h2", lines: [heading[1]] });
    } else if (paragraph) {
      paragraph.lines.push(line);
    } else if (line.trim()) {
      paragraph = { tag: "p", lines: [line] };
      blocks.push(paragraph);
    }
  }
  return blocks;
}

function closes(fence, line) {
  return line.startsWith(fence) && [...line].every((character) => character === fence[0]);
}

function emptyElement(tag) {
  if (tag !== "figure") return Object.assign(document.createElement(tag), { dir: "auto" });
  const figure = document.getElementById("code-block").content.firstElementChild.cloneNode(true);
  const button = figure.querySelector("button");
  button.addEventListener("click", () => copy(figure.querySelector("code"), button));
  return figure;
}

function fill(element, text, language) {
  const shown = shownBlocks.get(element);
  if (shown?.text === text && shown.language === language) return;
  shownBlocks.set(element, { text, language });
  if (element.localName === "figure") {
    element.querySelector("span").textContent = language;
    element.querySelector("code").textContent = text;
  } else {
    element.replaceChildren(...inlineNodes(text));
  }
}

function inlineNodes(text) {
  return text.split(INLINE).map((part, index) => {
    if (index % 2 === 0) return part; // `split` puts the matches at the odd places.
    const isCode = part.startsWith("`");
    const element = document.createElement(isCode ? "code" : "strong");
    element.append(...(isCode ? [part.slice(1, -1)] : inlineNodes(part.slice(2, -2))));
    return element;
  });
}

async function copy(code, button) {
  let isCopied = true;
  try {
    await navigator.clipboard.writeText(code.textContent);
  } catch {
    // Browsers offer the clipboard API only on localhost and over HTTPS.
    getSelection().selectAllChildren(code);
    isCopied = document.execCommand("copy");
  }
  button.textContent = isCopied ? "Copied" : "Selected";
  setTimeout(() => (button.textContent = "Copy"), COPIED_MILLISECONDS);
}
