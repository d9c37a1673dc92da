const $ = id => document.getElementById(id);
// Everything that users write goes in as textContent, never as markup.
const element = (tag, fields) => Object.assign(document.createElement(tag), fields);
const url = (thread, rest = "") => `threads/${encodeURIComponent(thread)}${rest}`;
const log = $("log"), box = $("text");
const UNREACHABLE = "The chat server cannot be reached.";

let thread;               // The open thread's id. The first message creates it on the server.
let threads = null;       // The list, once it has come.
let source, cursor, watchdog;
let back;                 // How far the reader has scrolled back.
let outage = "", failure = "";
const drafts = new Map(); // By thread: the text in the box, and the id that it was first sent with.
const outbox = [];

async function call(address, method, body) {
  const headers = { "content-type": "application/json" }, signal = AbortSignal.timeout(120_000);
  const reply = await fetch(address, { method, headers, signal, body: JSON.stringify(body) })
    .catch(() => { throw new Error(UNREACHABLE); });
  if (!reply.ok) throw new Error(await reply.text());
  return reply;
}

function showProblems() {
  const text = [failure, outage].filter(Boolean).join(" ");
  if ($("problem").textContent !== text) $("problem").textContent = text;
}

// The conversation

function showPart(part) {
  // The isolates keep right-to-left text from reordering the punctuation around it.
  const json = value => JSON.stringify(value, (_, v) => typeof v === "string" ? `\u2068${v}\u2069` : v);
  switch (part.type) {
    case "text": return element("p", { textContent: part.text, dir: "auto" });
    case "tool_call": return element("code", { textContent: `${part.name}(${json(part.args)})` });
    case "tool_result": return element("code", { textContent: `→ ${json(part.output)}` });
    default: return element("code", { textContent: `[${part.type}]` });
  }
}

function bubble({ id, role, content }) {
  const article = element("article", { id: `m-${id}`, className: role });
  article.append(...content.map(showPart));
  const text = content.filter(part => part.type === "text").map(part => part.text).join("\n");
  if (role === "user" && text) {
    const address = url(thread, `/messages/${encodeURIComponent(id)}`);
    const body = { id: crypto.randomUUID(), text };
    const regenerate = () => write("Not regenerated.", address, "PUT", body);
    article.appendChild(element("footer")).append(
      element("button", { textContent: "Regenerate", className: "regenerate", onclick: regenerate }),
      element("button", { textContent: "Edit", onclick: () => edit(address, text) }),
    );
  }
  return article;
}

// Stays at the end of the conversation, unless the reader has scrolled up.
function keepingTheEnd(change) {
  const wasAtEnd = log.scrollHeight - log.scrollTop - log.clientHeight < 40;
  change();
  if (wasAtEnd) log.scrollTop = log.scrollHeight;
}

// When the message box grows or a keyboard opens, the last lines stay in sight.
let logHeight = log.clientHeight;
new ResizeObserver(() => {
  log.scrollTop += Math.max(logHeight - log.clientHeight, 0);
  logHeight = log.clientHeight;
}).observe(log);

// The stream covers the newest messages, from `back.first` on. Older ones come a page at a time.
async function scrollBack() {
  if (!log.firstChild || log.scrollTop > 200) return;
  const mine = back ??= { first: log.firstChild.id, token: "" };
  if (mine.busy || mine.token === null) return;
  mine.busy = true;
  const page = await call(url(thread, `/messages?token=${encodeURIComponent(mine.token)}`))
    .then(reply => reply.json()).catch(() => null);
  mine.busy = false;
  if (!page || mine !== back) return; // After a failure, the next heartbeat tries again.
  const fromEnd = log.scrollHeight - log.scrollTop;
  for (const message of page.messages) {
    if (mine.isPastFirst) log.prepend(bubble(message));
    mine.isPastFirst ||= `m-${message.id}` === mine.first;
  }
  log.scrollTop = log.scrollHeight - fromEnd;
  mine.token = page.token;
  scrollBack();
}

function remove(id) {
  const article = $(`m-${id}`);
  if (article && article.id === back?.first) {
    // The stream says nothing of older messages, and this change may have taken them too.
    while (article.previousSibling) article.previousSibling.remove();
    back = null;
  }
  if (article?.contains(document.activeElement)) log.focus({ preventScroll: true });
  article?.remove();
}

function reset() {
  log.replaceChildren();
  back = null;
}

function showThreads() {
  const focused = document.activeElement.closest("nav a")?.hash;
  // A reply that crosses a delete leaves an empty thread behind, titled with its id.
  const listed = threads.filter(({ id, title }) => !(title === id && id.startsWith("web-")));
  const links = listed.map(({ id, title }) => element("a", {
    href: `#${encodeURIComponent(id)}`, textContent: title || "Empty thread", dir: "auto",
    ariaCurrent: id === thread ? "page" : null,
  }));
  const title = listed.find(({ id }) => id === thread)?.title;
  $("threads").replaceChildren(...links);
  links.find(link => link.hash === focused)?.focus({ preventScroll: true });
  $("title").textContent = title || "New thread";
  log.classList.toggle("new", !title);
}

// The connection

function setOutage(text) {
  if (outage && !text) failure = "";
  outage = text && `${text} Reconnecting…`;
  showProblems();
}

function connect() {
  source?.close();
  clearTimeout(watchdog);
  if (document.hidden) return; // A tab in the background frees one of the browser's six connections.
  // EventSource reconnects by itself, but not after an error status or on a line that goes silent.
  const expectHeartbeat = () => {
    clearTimeout(watchdog);
    watchdog = setTimeout(() => { setOutage(UNREACHABLE); connect(); }, 12_000);
  };
  const on = (name, handle) => source.addEventListener(name, event => {
    cursor = event.lastEventId || cursor;
    handle(JSON.parse(event.data));
  });
  source = new EventSource(url(thread, `/events?cursor=${encodeURIComponent(cursor)}`));
  source.onerror = () =>
    setOutage(source.readyState === source.CLOSED ? "This thread cannot be opened." : UNREACHABLE);
  on("added", message => { keepingTheEnd(() => log.append(bubble(message))); scrollBack(); });
  on("updated", message => keepingTheEnd(() => $(`m-${message.id}`)?.replaceWith(bubble(message))));
  on("removed", remove);
  on("reset", reset);
  on("threads", list => { threads = list; showThreads(); });
  on("health", problem => { setOutage(problem); expectHeartbeat(); scrollBack(); });
  expectHeartbeat();
}

function openThread() {
  if (!location.hash) history.replaceState(null, "", `#web-${crypto.randomUUID()}`);
  thread = location.hash.slice(1);
  try { thread = decodeURIComponent(thread); } catch { /* Typed with a bare %, so not encoded. */ }
  box.value = drafts.get(thread)?.text ?? "";
  cursor = failure = "";
  reset();
  showProblems();
  if (threads) showThreads();
  connect();
}

function newThread() {
  location.hash = `web-${crypto.randomUUID()}`;
  box.focus();
}

// Writing

// Sends requests one at a time, in order. If one fails, it and those behind it are undone.
async function write(ifFailed, address, method, body, undo) {
  if (outbox.push({ ifFailed, request: [address, method, body], undo }) > 1) return;
  $("form").ariaBusy = true;
  while (outbox.length) {
    try {
      await call(...outbox[0].request);
      outbox.shift();
      failure = "";
    } catch (error) {
      failure = outage ? outbox[0].ifFailed : `${outbox[0].ifFailed} ${error.message}`;
      outbox.splice(0).reverse().forEach(job => job.undo?.());
    }
    showProblems();
  }
  $("form").ariaBusy = false;
}

function setDraft(of, draft) {
  drafts.set(of, draft);
  if (of === thread) box.value = draft.text;
}

function send(event) {
  event.preventDefault();
  const to = thread, text = box.value.trim(), id = drafts.get(to)?.id ?? crypto.randomUUID();
  if (!text) return;
  setDraft(to, { text: "" });
  log.scrollTop = log.scrollHeight;
  write("Not sent.", url(to, "/messages"), "POST", { id, text }, () => {
    // It may have been stored after all. With the same id, sending it again makes no second copy.
    const typed = drafts.get(to).text;
    setDraft(to, typed ? { text: `${text}\n${typed}` } : { text, id });
  });
}

function edit(address, text) {
  $("edited").value = text;
  $("edit").onsubmit = event => {
    event.preventDefault();
    const body = { id: crypto.randomUUID(), text: $("edited").value.trim() };
    if (!body.text) return;
    $("editor").close();
    write("Not replaced.", address, "PUT", body, () => edit(address, body.text));
  };
  $("editor").showModal();
}

box.onkeydown = $("edited").onkeydown = event => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  event.target.form.requestSubmit();
};
box.oninput = () => drafts.set(thread, { text: box.value });
$("form").onsubmit = send;
$("cancel").onclick = () => $("editor").close();
$("new").onclick = newThread;
$("clear").onclick = () => {
  if (confirm("Clear this thread?")) write("Not cleared.", url(thread, "/messages"), "DELETE");
};
$("delete").onclick = () => {
  if (!confirm("Delete this thread?")) return;
  write("Not deleted.", url(thread), "DELETE");
  newThread();
};
log.onscroll = scrollBack;
onhashchange = openThread;
document.onvisibilitychange = connect;
openThread();
