// Keeps the page current. Without this script every link and form still works.

const REFRESH_MS = 2000;
const PATIENCE_MS = 15000;

const main = document.getElementById("main");
const live = document.getElementById("live");
const notice = document.getElementById("notice");
const boxes = () => [...document.querySelectorAll("input[name=ref]")];
let isStopped = false;
let isChanging = false;
let changes = 0;

// Changes only what differs, so that focus, selected text and typed text stay where they are.
function morph(old, fresh, isHeld) {
  if (old.nodeType !== Node.ELEMENT_NODE) {
    if (old.nodeValue !== fresh.nodeValue) old.nodeValue = fresh.nodeValue;
    return;
  }
  if (isHeld(old)) return;
  for (const name of old.getAttributeNames()) {
    if (!fresh.hasAttribute(name)) old.removeAttribute(name);
  }
  for (const { name, value } of fresh.attributes) {
    if (old.getAttribute(name) !== value) old.setAttribute(name, value);
  }
  const unmatched = new Map();
  const key = (node) => `${node.nodeName}#${node.id ?? ""}`;
  for (const child of old.childNodes) {
    unmatched.set(key(child), [...(unmatched.get(key(child)) ?? []), child]);
  }
  const pairs = [...fresh.childNodes].map((child) => [unmatched.get(key(child))?.shift(), child]);
  for (const child of [...unmatched.values()].flat()) old.removeChild(child);
  let next = old.firstChild;
  for (const [kept, child] of pairs) {
    if (kept) morph(kept, child, isHeld);
    if (kept && kept === next) next = next.nextSibling;
    else old.insertBefore(kept ?? child, next);
  }
}

// Text between elements would make `morph` move elements, and moving one takes its focus.
function compact(root) {
  for (const parent of [root, ...root.querySelectorAll("section, form, div, tbody, tr, td, nav")]) {
    for (const node of [...parent.childNodes]) {
      if (node.nodeType === Node.TEXT_NODE && !node.nodeValue.trim()) node.remove();
    }
  }
  return root;
}

async function load(options) {
  const response = await fetch(location.href, options);
  const text = await response.text();
  if (response.status === 401) location.reload();
  const page = new DOMParser().parseFromString(text, "text/html");
  if (!page.getElementById("main")) throw new Error(text.slice(0, 300));
  return { page, isOk: response.ok };
}

function show(page, isHeld) {
  morph(main, compact(page.getElementById("main")), isHeld);
  showSelection();
}

// New failures would push a row that somebody is working on off the page.
function isInUse(element) {
  const isList = element.id === "messages" || element.id === "paging";
  return isList && Boolean(document.querySelector("#messages:focus-within, #messages :checked"));
}

function showState(state) {
  live.hidden = !("live" in main.dataset);
  live.textContent = live.dataset.state = state;
}

async function refresh() {
  if ("live" in main.dataset && !(isStopped || isChanging || document.hidden)) {
    const before = changes;
    const headers = { "X-Messenger-Refresh": "1" };
    try {
      const { page, isOk } = await load({ headers, signal: AbortSignal.timeout(PATIENCE_MS) });
      if (isOk && before === changes && !isStopped) show(page, isInUse);
      if (!isStopped) showState(isOk ? "Live" : "Out of date");
    } catch {
      if (!isStopped) showState("Out of date");
    }
  }
  setTimeout(refresh, REFRESH_MS);
}

function showSelection() {
  const all = document.getElementById("all");
  if (!all) return;
  const count = boxes().filter((box) => box.checked).length;
  all.checked = count === boxes().length;
  all.indeterminate = count > 0 && !all.checked;
  document.getElementById("selected").textContent = count ? `${count} selected` : "Select all";
  for (const button of document.querySelectorAll("[data-bulk]")) button.disabled = !count;
}

async function change(form, button) {
  const body = new URLSearchParams(new FormData(form, button));
  isChanging = true;
  changes += 1;
  document.body.classList.add("changing");
  try {
    const { page } = await load({ method: "POST", body });
    show(page, () => false);
    notice.replaceChildren(...page.getElementById("notice").childNodes);
    if (document.activeElement === document.body || document.activeElement.disabled) {
      (document.getElementById("all") ?? main).focus({ preventScroll: true });
    }
  } catch (error) {
    const text = `That may not have happened. ${error.message}`;
    notice.replaceChildren(Object.assign(document.createElement("p"), { className: "problem" }));
    notice.firstChild.textContent = text;
  } finally {
    isChanging = false;
    document.body.classList.remove("changing");
  }
}

if (main) {
  document.addEventListener("submit", (event) => {
    const question = event.submitter?.dataset.confirm;
    if (isChanging || (question && !confirm(question))) {
      event.preventDefault();
    } else if ("inline" in event.target.dataset) {
      event.preventDefault();
      change(event.target, event.submitter);
    }
  });
  document.addEventListener("change", ({ target }) => {
    if (target.id === "all") for (const box of boxes()) box.checked = target.checked;
    showSelection();
  });
  document.addEventListener("keydown", (event) => {
    const search = document.querySelector("input[type=search]");
    // It would press the form's first button.
    if (event.key === "Enter" && event.target.type === "checkbox") event.preventDefault();
    if (event.key === "Escape") notice.replaceChildren();
    if (event.key === "/" && search && event.target !== search) {
      event.preventDefault();
      search.select();
    }
  });
  notice.addEventListener("click", () => notice.replaceChildren());
  live.addEventListener("click", () => {
    isStopped = !isStopped;
    showState(isStopped ? "Not refreshing" : "Live");
  });
  compact(main);
  showState("Live");
  showSelection();
  setTimeout(refresh, REFRESH_MS);
}
