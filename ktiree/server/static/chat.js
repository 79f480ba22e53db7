// The conversation, and the controls around it.

import { chatChunks, servedModel } from "./api.js";
import { attach, attachFiles, preview, takeAttachments } from "./attachments.js";
import { showMarkdown } from "./markdown.js";

const KEY_ITEM = "ktiree-api-key";
const END_MARGIN_PIXELS = 24; // A reader this near the end is following the reply.

const byId = (id) => document.getElementById(id);
const fromTemplate = (id) => byId(id).content.firstElementChild.cloneNode(true);
const log = byId("log");
const scroller = byId("scroller");
const input = byId("message");

let messages = [];
let running = null; // The AbortController of the reply that is being written.
let apiKey = "";

/** One reply of the model, as it arrives. */
class Reply {
  element = fromTemplate("reply");
  #content = "";
  #reasoning = "";
  #pieces = 0;
  #firstPieceTime = 0;
  #speed = "";
  #note = "";
  #frame = 0;

  get isEmpty() {
    return !this.#pieces;
  }

  get message() {
    return { role: "assistant", content: this.#content, reasoning_content: this.#reasoning || undefined };
  }

  add(chunk) {
    const choice = chunk.choices?.[0];
    const { content, reasoning_content: reasoning } = choice?.delta ?? {};
    if (content || reasoning) {
      this.#content += content ?? "";
      this.#reasoning += reasoning ?? "";
      this.#countPiece();
    }
    if (choice?.finish_reason === "length") this.#note = "Cut off at the token limit";
    if (chunk.timings) this.#speed = describeTimings(chunk.timings);
    if (!this.isEmpty) this.#frame ||= requestAnimationFrame(() => this.#draw());
  }

  end(note) {
    this.#note = note || this.#note || (this.isEmpty ? "The reply is empty" : "");
    cancelAnimationFrame(this.#frame);
    this.#draw(true);
  }

  /** Estimates the speed until the server's timings arrive. A piece is usually one token. */
  #countPiece() {
    if (!this.#pieces++) this.#firstPieceTime = performance.now();
    const seconds = (performance.now() - this.#firstPieceTime) / 1000;
    if (this.#pieces > 1 && seconds) this.#speed = `about ${describeRate((this.#pieces - 1) / seconds)}`;
  }

  #draw(hasEnded = false) {
    this.#frame = 0;
    const part = (selector) => this.element.querySelector(selector);
    keepingEndInView(() => {
      part("details").hidden = !this.#reasoning.trim();
      setText(part("summary"), this.#content || hasEnded ? "Reasoning" : "Reasoning…");
      setText(part(".reasoning"), this.#reasoning.trim());
      showMarkdown(part(".answer"), this.#content);
      setText(part(".status"), [this.#note, this.#speed].filter(Boolean).join(" · "));
    });
  }
}

function describeRate(perSecond) {
  return `${perSecond.toFixed(perSecond < 100 ? 1 : 0)} tokens/s`;
}

function describeTimings(timings) {
  const phase = (count, rate) => `${count.toLocaleString("en")} tokens${rate ? ` at ${describeRate(rate)}` : ""}`;
  const cached = timings.cache_n ? `, ${timings.cache_n.toLocaleString("en")} more cached` : "";
  const reply = phase(timings.predicted_n, timings.predicted_per_second);
  return `Reply: ${reply} · Prompt: ${phase(timings.prompt_n, timings.prompt_per_second)}${cached}`;
}

/** Sets an element's text only if it differs, since setting it clears the user's selection. */
function setText(element, text) {
  if (element.textContent !== text) element.textContent = text;
}

/** Makes a change to the page, and scrolls after it unless the user has scrolled up. */
function keepingEndInView(change) {
  const wasAtEnd = scroller.scrollHeight - scroller.scrollTop - scroller.clientHeight <= END_MARGIN_PIXELS;
  change();
  if (wasAtEnd) scroller.scrollTop = scroller.scrollHeight;
}

function fitInput() {
  keepingEndInView(() => {
    input.style.height = "auto";
    input.style.height = `${input.scrollHeight + input.offsetHeight - input.clientHeight}px`;
  });
}

function setInput(text) {
  input.value = text;
  fitInput();
}

function setRunning(controller) {
  const buttonHadFocus = [byId("send"), byId("stop")].includes(document.activeElement);
  running = controller;
  byId("send").hidden = Boolean(running);
  byId("stop").hidden = !running;
  log.setAttribute("aria-busy", Boolean(running)); // Screen readers then wait for the whole reply.
  if (buttonHadFocus) byId(running ? "stop" : "send").focus();
}

function showError(error) {
  const needsKey = error?.status === 401;
  keepingEndInView(() => {
    byId("error").hidden = !error;
    byId("error").textContent = needsKey && !apiKey ? "This server needs an API key." : error?.message;
    if (needsKey) byId("key-form").hidden = false;
  });
  if (needsKey) byId("key").select();
}

async function send() {
  if (running) return;
  const text = input.value;
  const images = takeAttachments();
  if (!text.trim() && !images.length) return;
  const question = fromTemplate("question");
  question.append(...images.map(preview), text);
  const parts = images.map((url) => ({ type: "image_url", image_url: { url } }));
  const content = images.length ? [...parts, { type: "text", text }] : text;
  const asked = [...messages, { role: "user", content }];
  const reply = new Reply();
  const controller = new AbortController();
  showError(null);
  setInput("");
  setRunning(controller);
  log.append(question, reply.element);
  scroller.scrollTop = scroller.scrollHeight;

  let note = "";
  try {
    for await (const chunk of chatChunks(asked, apiKey, controller.signal)) reply.add(chunk);
  } catch (error) {
    note = controller.signal.aborted ? "Stopped" : "Interrupted";
    if (!controller.signal.aborted) showError(error);
  }
  if (running !== controller) return; // A new chat has begun.
  setRunning(null);
  if (note && reply.isEmpty) {
    // Nothing was answered, so the question goes back to be edited or sent again.
    question.remove();
    reply.element.remove();
    setInput([text, input.value].filter(Boolean).join("\n"));
    images.forEach(attach);
  } else {
    reply.end(note);
    messages = [...asked, reply.message];
  }
}

function newChat() {
  running?.abort();
  setRunning(null);
  messages = [];
  log.replaceChildren();
  showError(null);
  input.focus();
}

/** Asks for the model's name, which also shows whether the key is right. */
async function connect() {
  try {
    const model = await servedModel(apiKey);
    document.title = byId("model").textContent = model.id;
    byId("attach").hidden = !model.input_modalities.includes("image");
    byId("key-form").hidden = true;
    input.focus();
  } catch (error) {
    showError(error);
  }
}

/** Returns the storage that lasts as long as the tab, or null if the browser blocks it. */
function tabStorage() {
  try {
    return sessionStorage;
  } catch {
    return null;
  }
}

byId("composer").addEventListener("submit", (event) => {
  event.preventDefault();
  send();
});
byId("key-form").addEventListener("submit", (event) => {
  event.preventDefault();
  apiKey = byId("key").value.trim();
  tabStorage()?.setItem(KEY_ITEM, apiKey);
  showError(null);
  connect();
});
input.addEventListener("keydown", (event) => {
  // Enter also confirms a word in an input method, which Safari reports only as key code 229.
  if (event.key !== "Enter" || event.shiftKey || event.isComposing || event.keyCode === 229) return;
  event.preventDefault();
  send();
});
input.addEventListener("input", fitInput);
input.addEventListener("paste", (event) => byId("attach").hidden || attachFiles(event.clipboardData.files));
byId("attach").addEventListener("click", () => byId("files").click());
byId("files").addEventListener("change", ({ target }) => {
  attachFiles(target.files);
  target.value = ""; // So that the same file can be chosen again.
});
byId("stop").addEventListener("click", () => running?.abort());
byId("new-chat").addEventListener("click", newChat);

apiKey = tabStorage()?.getItem(KEY_ITEM) ?? "";
connect();
