// Keeps a page up to date and sends its forms, changing only what differs: focus, selection and place stay.
const main = document.querySelector("main");
const trouble = document.getElementById("trouble");
const TIMEOUT = 15_000; // milliseconds
let latest = Promise.resolve();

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
  for (const { name } of [...node.attributes]) if (!next.hasAttribute(name)) node.removeAttribute(name);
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

async function show(url, options, row) {
  const response = await fetch(url, { ...options, signal: AbortSignal.timeout(TIMEOUT) });
  if (response.status === 401) return location.reload();
  if (!response.ok) throw new Error(response.statusText);
  const page = new DOMParser().parseFromString(await response.text(), "text/html");
  const anchor = row ?? (scrollY ? firstRowInView() : null);
  const top = anchor?.getBoundingClientRect().top;
  for (const part of document.querySelectorAll("[data-live]")) update(part, page.getElementById(part.id));
  if (anchor?.isConnected) scrollBy(0, anchor.getBoundingClientRect().top - top);
  main.dataset.refresh = page.querySelector("main").dataset.refresh;
}

// One request at a time, so that an older page never replaces a newer one.
function inTurn(work, failure) {
  latest = latest.then(work).then(() => "", () => failure).then((message) => {
    trouble.textContent = message;
    trouble.hidden = !message;
  });
  return latest;
}

async function refresh() {
  if (document.hidden || !Number(main.dataset.refresh)) return;
  await inTurn(() => show(main.dataset.source), "This page has stopped updating. Is the proxy running?");
}

async function tick() {
  await refresh();
  setTimeout(tick, main.dataset.refresh * 1000);
}

if (Number(main.dataset.refresh)) setTimeout(tick, main.dataset.refresh * 1000);
document.addEventListener("visibilitychange", refresh);
for (const select of document.querySelectorAll("select")) select.onchange = () => select.form.requestSubmit();

main.addEventListener("submit", (event) => {
  const { target: form, submitter } = event;
  if (form.method !== "post" || !form.closest("[data-live]")) return;
  event.preventDefault();
  const action = submitter.hasAttribute("formaction") ? submitter.formAction : form.action;
  const body = new URLSearchParams(new FormData(form, submitter));
  const row = form.closest("article");
  inTurn(() => show(action, { method: "POST", body }, row), "That did not go through. Is the proxy running?");
});
