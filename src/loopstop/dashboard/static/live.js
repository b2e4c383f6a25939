// Keeps a page up to date and sends its forms, changing only what differs: focus, selection and place stay.
const main = document.querySelector("main");
const trouble = document.getElementById("trouble");
const failure = document.getElementById("failure");
const TIMEOUT = 15_000; // milliseconds
const DOUBLE_PRESS = 500; // milliseconds within which a second press is taken for part of the first
const MAX_SEARCH = 500; // characters, so that the URL stays short enough for any server
const SIGNED_OUT = "You are signed out. Reload the page to sign in.";
let latest = Promise.resolve();
let failedForm;

class Refusal extends Error {}

// Finds the old version of `next` among `from` and its later siblings. Nodes are never moved: they would lose focus.
function counterpart(from, next) {
  if (next.nodeType !== Node.ELEMENT_NODE) return from?.nodeType === next.nodeType ? from : null;
  for (let node = from; node; node = node.nextSibling) {
    if (node.nodeName === next.nodeName && node.id === next.id) return node;
    if (node.id && !next.id) break;
  }
  return null;
}

function update(node, next) {
  if (node.isEqualNode(next)) return;
  if (node.nodeType !== Node.ELEMENT_NODE) {
    node.nodeValue = next.nodeValue;
    return;
  }
  for (const { name } of [...node.attributes]) {
    if (!next.hasAttribute(name) && name !== "aria-disabled") node.removeAttribute(name);
  }
  for (const { name, value } of next.attributes) if (node.getAttribute(name) !== value) node.setAttribute(name, value);
  const kept = new Set([...next.children].map((child) => child.id));
  for (const child of [...node.children]) if (child.id && !kept.has(child.id)) child.remove();
  let at = node.firstChild;
  const removeUpTo = (end) => {
    while (at !== end) {
      const gone = at;
      at = at.nextSibling;
      gone.remove();
    }
  };
  for (const child of [...next.childNodes]) {
    const old = counterpart(at, child);
    if (old) {
      removeUpTo(old);
      at = old.nextSibling;
      update(old, child);
    } else {
      node.insertBefore(child, at);
    }
  }
  removeUpTo(null);
}

function firstRowInView() {
  return [...main.querySelectorAll("li[id], tr[id], article[id]")].find((row) => row.getBoundingClientRect().top >= 0);
}

// The URL of a live run's latest steps, if the reader is at its end.
function followed() {
  const end = main.querySelector("[data-latest]");
  return end?.getBoundingClientRect().top < innerHeight ? end.dataset.latest : null;
}

async function load(url, options) {
  const response = await fetch(url, { ...options, signal: AbortSignal.timeout(TIMEOUT) });
  if (response.status === 401) throw new Refusal(SIGNED_OUT);
  const page = new DOMParser().parseFromString(await response.text(), "text/html");
  if (!response.ok) throw new Refusal(page.getElementById("cause")?.textContent ?? `HTTP ${response.status}.`);
  return page;
}

// `anchor` keeps its place in the window.
function show(page, anchor = scrollY ? firstRowInView() : null) {
  const top = anchor?.getBoundingClientRect().top;
  for (const part of document.querySelectorAll("[data-live]")) update(part, page.getElementById(part.id));
  if (anchor?.isConnected) scrollBy(0, anchor.getBoundingClientRect().top - top);
  Object.assign(main.dataset, page.querySelector("main").dataset);
}

// One request at a time, so that an older page never replaces a newer one.
function inTurn(work, onFailure) {
  latest = latest.then(work).catch(onFailure);
  return latest;
}

function causeOf(error) {
  return error instanceof Refusal ? error.message : "Is the proxy running?";
}

async function showChanges() {
  const latestSteps = followed();
  const page = await load(latestSteps ?? main.dataset.source);
  const isFollowing = followed();
  if (latestSteps && !isFollowing) return; // the reader has scrolled up meanwhile, to steps that this page may lack
  const lastRow = () => main.querySelector(".timeline > :nth-last-child(2)")?.id;
  const before = lastRow();
  show(page);
  if (isFollowing && lastRow() !== before) scrollTo(0, document.documentElement.scrollHeight);
  trouble.hidden = true;
}

async function refresh() {
  if (document.hidden || !Number(main.dataset.refresh)) return;
  await inTurn(showChanges, (error) => {
    if (error.message === SIGNED_OUT && failure.hidden) return location.reload();
    trouble.textContent = `This page has stopped updating. ${causeOf(error)}`;
    trouble.hidden = false;
  });
}

async function tick() {
  await refresh();
  setTimeout(tick, main.dataset.refresh * 1000);
}

// A button turns into its opposite, so its form takes no other press for a moment.
async function send(form, button) {
  const action = button.hasAttribute("formaction") ? button.formAction : form.action;
  const body = new URLSearchParams(new FormData(form, button));
  const label = button.textContent;
  const pause = new Promise((resolve) => setTimeout(resolve, DOUBLE_PRESS));
  const post = async () => {
    show(await load(action, { method: "POST", body }), form.closest("article") ?? undefined);
    if (form === failedForm) failure.hidden = true;
  };
  form.ariaDisabled = "true";
  await inTurn(post, (error) => {
    const outcome = error.name === "TimeoutError" ? "may not have gone through" : "did not go through";
    failure.querySelector("span").textContent = `“${label}” ${outcome}. ${causeOf(error)}`;
    failure.hidden = false;
    failedForm = form;
  });
  await pause;
  form.ariaDisabled = null;
}

// Of a stop's whole answer, only the run's id is needed.
function shortened(text) {
  if (text.length <= MAX_SEARCH) return text;
  return text.replace(/\p{Cf}/gu, "").match(/loopstop show \d{19}/)?.[0] ?? text.slice(0, MAX_SEARCH);
}

function isLive(form) {
  return form?.method === "post" && form.closest("[data-live]");
}

if (Number(main.dataset.refresh)) setTimeout(tick, main.dataset.refresh * 1000);
document.addEventListener("visibilitychange", refresh);
for (const select of document.querySelectorAll("select")) select.onchange = () => select.form.requestSubmit();
failure.querySelector("button").onclick = () => (failure.hidden = true);

// A slow double click, or a key that is held down, outlasts the pause in `send`.
for (const type of ["click", "keydown"]) {
  main.addEventListener(type, (event) => {
    const isRepeat = event.detail > 1 || (event.repeat && event.key === "Enter");
    if (isRepeat && isLive(event.target.form)) event.preventDefault();
  });
}

main.addEventListener("submit", (event) => {
  const { target: form, submitter } = event;
  if (form.search) form.search.value = shortened(form.search.value);
  if (!isLive(form)) return;
  event.preventDefault();
  if (!form.ariaDisabled) send(form, submitter);
});
